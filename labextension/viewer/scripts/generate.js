// Writes src/generated/ from the report's JSON Schema: its types, and a validator that is compiled
// now because a strict content security policy forbids compiling it in the browser. The labels are
// the Python package's own, so that every view uses the same words.
import Ajv from 'ajv/dist/2020.js';
import standaloneCode from 'ajv/dist/standalone/index.js';
import { compile } from 'json-schema-to-typescript';
import { mkdir, readFile, writeFile } from 'node:fs/promises';

const SCHEMA = new URL('../../../compile_magic/report/schema.json', import.meta.url);
const LABELS = new URL('labels.json', SCHEMA);
const OUT = new URL('../src/generated/', import.meta.url);

const schema = JSON.parse(await readFile(SCHEMA, 'utf8'));
const classes = [schema, ...Object.values(schema.$defs)];

// Pydantic states no default for a list or a dict that starts empty.
for (const { properties, required = [] } of classes) {
  for (const [name, field] of Object.entries(properties)) {
    if (!required.includes(name) && !('default' in field)) {
      field.default = field.type === 'array' ? [] : {};
    }
  }
}

/** Ajv fills in no default under `anyOf`, so a union of types is given to it as a list of them. */
function withoutAnyOf(node) {
  if (typeof node !== 'object' || node === null || Array.isArray(node)) return node;
  const { anyOf, ...rest } = node;
  const plain = Object.fromEntries(Object.entries(rest).map(([k, v]) => [k, withoutAnyOf(v)]));
  if (!anyOf) return plain;
  const choices = anyOf.map((c) =>
    withoutAnyOf(c.$ref ? schema.$defs[c.$ref.split('/').pop()] : c),
  );
  const merged = Object.assign({}, ...choices, plain, { type: choices.map((c) => c.type) });
  return merged.enum ? { ...merged, enum: [...merged.enum, null] } : merged;
}

const ajv = new Ajv({
  useDefaults: true,
  allowUnionTypes: true,
  code: { source: true, esm: true },
});
const validator = standaloneCode(ajv, ajv.compile(withoutAnyOf(schema)));

// The validator fills in every default, so no field is optional once it has run.
for (const each of classes) {
  each.required = Object.keys(each.properties);
}
const types = await compile(schema, 'Report', { additionalProperties: false });

await mkdir(OUT, { recursive: true });
await writeFile(new URL('model.ts', OUT), types);
await writeFile(new URL('labels.ts', OUT), `export const LABELS = ${await readFile(LABELS)};\n`);
await writeFile(new URL('validate.js', OUT), validator);
await writeFile(
  new URL('validate.d.ts', OUT),
  `import type { ValidateFunction } from 'ajv';
import type { Report } from './model';
export declare const validate: ValidateFunction<Report>;
`,
);
