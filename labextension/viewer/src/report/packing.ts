import { strFromU8, strToU8, unzlibSync } from 'fflate';

/**
 * Put back the parts that `compile_magic/report/packing.py` compressed to keep a notebook small.
 * Each replaces a value that is there, and the whole is validated afterwards. Throws if damaged.
 */
export function unpack(data: object, mostBytes: number): void {
  if (!('packed' in data)) return;
  const { bytes, zlib } = data.packed as { bytes: number; zlib: string };
  if (!(bytes <= mostBytes)) throw new RangeError('Too large.');
  const text = strFromU8(unzlibSync(strToU8(atob(zlib), true), { out: new Uint8Array(bytes) }));
  delete data.packed;
  for (const [path, value] of JSON.parse(text) as [string[], unknown][]) {
    path.reduce<unknown>((holder, key, depth) => {
      if (!Object.hasOwn(holder as object, key)) throw new RangeError('No such place.');
      if (depth === path.length - 1) Reflect.set(holder as object, key, value);
      return Reflect.get(holder as object, key);
    }, data);
  }
}
