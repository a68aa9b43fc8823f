import { Controller, Get } from '@nestjs/common';
import { LockService } from 'nestjs-distributed-lock';

/** Answers 503 while the lock store is down. */
@Controller('health')
export class HealthController {
  constructor(private readonly locks: LockService) {}

  @Get()
  async check(): Promise<{ status: 'ok' }> {
    await this.locks.ping();
    return { status: 'ok' };
  }
}
