import assert from 'node:assert/strict';
import { test } from 'node:test';
import { deflateSync } from 'node:zlib';

import { readReport } from '../src/report/read';
import { storedText } from './reports';

const text = storedText('v1-gpu-large-sine');
const changed = (fields: object): unknown => ({ ...(JSON.parse(text) as object), ...fields });

void test('a report opens as text, with a byte-order mark, and as data that stays as it was', () => {
  const data = changed({ findings: undefined });
  assert.deepEqual(readReport(data).report?.findings, []);
  assert.deepEqual(data, changed({ findings: undefined }));
  assert.equal(readReport(`\uFEFF${text}`).report?.kind, 'bench');
});

void test('what cannot be opened is told why', () => {
  for (const [data, words] of [
    [text.slice(0, 500), /cut short/],
    [{ cells: [] }, /not a compile-magic report/],
    [changed({ schema_version: 99 }), /newer version \(99\)/],
    [changed({ variants: [{ label: 1 }] }), /damaged: variants\.0/],
  ] as const) {
    assert.match(readReport(data).error ?? '', words);
  }
});

void test('packed parts are put back, but only in places that the report has', () => {
  const packed = (path: string[], value: unknown, bytes?: number) => {
    const parts = Buffer.from(JSON.stringify([[path, value]]));
    const zlib = deflateSync(parts).toString('base64');
    return readReport(changed({ packed: { bytes: bytes ?? parts.length, zlib } }));
  };
  assert.equal(packed(['variants', '0', 'label'], 'µ').report?.variants[0]?.label, 'µ');
  assert.match(packed(['variants', '0', 'label'], 1).error ?? '', /damaged: variants\.0\.label/);
  for (const { error } of [packed(['__proto__', 'id'], ''), packed(['id'], '', 1e9)]) {
    assert.match(error ?? '', /packed parts/);
  }
});
