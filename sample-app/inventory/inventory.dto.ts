import { Type } from 'class-transformer';
import {
  ArrayMaxSize,
  ArrayNotEmpty,
  ArrayUnique,
  IsInt,
  IsObject,
  Matches,
  Max,
  Min,
  ValidateNested,
} from 'class-validator';

const PRODUCT_ID = /^[\w-]{1,64}$/;
const MOST = 1_000_000;

/** With no colon, so that one user's key can never read as another's. */
export const USER = /^[\w.@+-]{1,128}$/;

/** A new product. */
export class CreateProductDto {
  @Matches(PRODUCT_ID)
  id!: string;

  @IsInt()
  @Min(0)
  @Max(MOST)
  stock!: number;
}

/** How many items to take or to add. */
export class QuantityDto {
  @IsInt()
  @Min(1)
  @Max(MOST)
  quantity!: number;
}

/** One product of an order. */
export class OrderLineDto extends QuantityDto {
  @Matches(PRODUCT_ID)
  id!: string;
}

/** An order for one product or several. */
export class OrderDto {
  @ArrayNotEmpty()
  @ArrayMaxSize(100)
  @ArrayUnique((line?: OrderLineDto) => line?.id, { message: 'lines must name each product once' })
  @IsObject({ each: true })
  @ValidateNested({ each: true })
  @Type(() => OrderLineDto)
  lines!: OrderLineDto[];
}
