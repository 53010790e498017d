import assert from 'node:assert/strict';
import { test } from 'node:test';

import type { Kernel } from '../src/generated/model';
import { compareKernels } from '../src/report/diff';
import { kernelDocument } from '../src/report/documents';
import { isGenerated, listKernels, type Filter } from '../src/report/kernels';
import { sourceRows } from '../src/report/source';
import { stored } from './reports';

const { report, variant } = stored('v1-gpu-bert-training');
const generated = variant.kernels.find(isGenerated);
assert.ok(generated);
const ANY: Filter = { query: '', phase: null, kind: null, focus: null };

const kernel = (name: string, fields: Partial<Kernel>): Kernel => ({
  ...generated,
  name,
  ...fields,
});
const names = (kernels: Kernel[]) => kernels.map(({ name }) => name);

void test('kernels sort by time, and by the numbers in their names', () => {
  const kernels = [
    kernel('k_10', { time_s: 1 }),
    kernel('k_9', { time_s: null }),
    kernel('k_11', { time_s: 2 }),
  ];
  assert.deepEqual(names(listKernels(kernels, ANY, 'time')), ['k_11', 'k_10', 'k_9']);
  assert.deepEqual(names(listKernels(kernels, ANY, 'name')), ['k_9', 'k_10', 'k_11']);
});

void test('a search needs every word, and a module takes in its repeated blocks', () => {
  const at = (module: string) => [{ file: 'a.py', line: 1, code: '', module, cell_id: null }];
  const kernels = [
    kernel('first', { ops: ['gelu', 'cos'], origins: at('m.layer.*.fc') }),
    kernel('second', { ops: ['gelu'], origins: at('m.head') }),
  ];
  const found = (filter: Partial<Filter>) =>
    names(listKernels(kernels, { ...ANY, ...filter }, 'launch'));
  assert.deepEqual(found({ query: ' COS gelu' }), ['first']);
  assert.deepEqual(found({ focus: { module: 'm.layer.3' } }), ['first']);
  assert.deepEqual(found({ focus: { module: 'm' } }), ['first', 'second']);
  assert.deepEqual(found({ kind: 'library' }), []);
});

void test('a diff pairs equal code first, whatever the names and the order', () => {
  const made = (name: string, fingerprint: string, code_hash: string) =>
    kernel(name, { fingerprint, code_hash });
  const before = [made('a', 'relu', '1'), made('b', 'relu', '2'), made('c', 'sin', '3')];
  const after = [made('x', 'relu', '9'), made('y', 'relu', '1'), made('z', 'cos', '3')];
  assert.deepEqual(
    compareKernels(before, after).map((each) => [each.change, each.before?.name, each.after?.name]),
    [
      ['changed', 'b', 'x'],
      ['same', 'a', 'y'],
      ['added', undefined, 'z'],
      ['gone', 'c', undefined],
    ],
  );
});

void test("a kernel's file has a safe name, and only the report's own sources", () => {
  assert.equal(kernelDocument(report, kernel('../x y', {}))?.filename, '_x_y.py');
  assert.equal(kernelDocument(report, kernel('k', { source_id: 'constructor' })), null);
});

void test('the source view counts each kernel once at each of its lines', () => {
  const origin = { file: 'b.py', line: 4, code: '  y = x + 1', module: null, cell_id: null };
  const kernels = [kernel('k', { origins: [origin, origin, { ...origin, file: 'In [1]' }] })];
  const rows = sourceRows({ ...report, files: {} }, { ...variant, kernels, by_line: [] });
  assert.deepEqual(
    rows.map((row) => (row.line === null ? row.file : [row.text, row.kernels])),
    ['In [1]', ['y = x + 1', 1], 'b.py', ['y = x + 1', 1]],
  );
});
