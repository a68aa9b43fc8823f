import { RequestMethod } from '@nestjs/common';
import { HTTP_CODE_METADATA, METHOD_METADATA } from '@nestjs/common/constants.js';

/** Where `@ApiResponse` keeps a route's responses. Writing there needs no import of the package. */
const RESPONSES = 'swagger/apiResponse';
/** The static method in which Swagger's compiler plugin describes a controller's routes. */
const PLUGIN_METADATA = '_OPENAPI_METADATA_FACTORY';

const CONFLICT = { description: 'The resource is busy. Try again later.' };

/** Adds the 409 to a route's OpenAPI description, unless the route or its controller has one. */
export function documentConflict(prototype: object, name: string, method: object): void {
  const [own, shared] = [method, prototype.constructor].map(
    (target) => Reflect.getMetadata(RESPONSES, target) as Record<number, object> | undefined,
  );
  if (own?.[409] || shared?.[409]) return;
  if (own) return Reflect.defineMetadata(RESPONSES, { ...own, 409: CONFLICT }, method);

  // Swagger shows the usual status only for a route that lists no response, so it is listed here.
  // It gives way to the plugin's fuller entry, which under SWC is loaded only after start-up.
  const success = String(
    (Reflect.getMetadata(HTTP_CODE_METADATA, method) as number | undefined) ??
      (Reflect.getMetadata(METHOD_METADATA, method) === RequestMethod.POST ? 201 : 200),
  );
  const plugin = prototype.constructor as { [PLUGIN_METADATA]?: () => Record<string, object> };
  const isHidden = (status: string | symbol): boolean =>
    status === success && Object.keys(plugin[PLUGIN_METADATA]?.()[name] ?? {}).length > 0;
  const responses = new Proxy<Record<string | symbol, object>>(
    { [success]: { description: '' }, 409: CONFLICT },
    {
      ownKeys: (listed) => Object.keys(listed).filter((status) => !isHidden(status)),
      get: (listed, status) => (isHidden(status) ? undefined : listed[status]),
    },
  );
  Reflect.defineMetadata(RESPONSES, responses, method);
}
