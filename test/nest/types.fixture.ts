import { applyDecorators, Post } from '@nestjs/common';
import { of } from 'rxjs';
import { LeaderOnly, Locked } from '../../lib/index.js';

export class Methods {
  @Locked((id: string) => `a:${id}`)
  async promise(id: string, more?: number) {
    return [id, more];
  }

  @Locked('a')
  async generic<T>(value: T): Promise<T> {
    return value;
  }

  @LeaderOnly('a')
  stream() {
    return of(1);
  }

  @applyDecorators(Post(), Locked('a'), LeaderOnly('a'))
  async composed() {}

  // @ts-expect-error Its caller would get a promise where the types promise a number.
  @Locked('a')
  synchronous() {
    return 1;
  }

  // @ts-expect-error Its caller would not know to wait.
  @LeaderOnly('a')
  nothing(): void {}
}
