import assert from 'node:assert/strict';
import { test } from 'node:test';

import type { Kernel } from '../src/generated/model';
import { EarlierRuns, editCommand, findLine } from '../src/notebook';
import { editableName, isGenerated } from '../src/report/kernels';
import { comparableRuns, distinctTitles, type Run } from '../src/report/runs';
import { stored } from './reports';

const { report, variant } = stored('v1-gpu-large-sine');

void test('a line is found by its text, told from its twin, and not guessed', () => {
  const text = 'a = 1\nh = f(h)\nb = 2\nh = f(h)\nreturn h';
  const at = { line: 4, code: 'h = f(h)', excerpt: { first_line: 1, text } };
  assert.equal(findLine(`\n\n${text}`, at), 5);
  assert.equal(findLine(text.replace('f(h)\nreturn', 'f(h) + 1\nreturn'), at), undefined);
});

void test("a cell's last five runs outlive its reruns", () => {
  const [runs, cell] = [new EarlierRuns<object, { key: string }>(), {}];
  for (const key of 'abcdef') runs.update(cell, [{ key }]);
  assert.deepEqual(runs.update(cell, []), []);
  const earlier = runs.update(cell, [{ key: 'g' }]);
  assert.equal(earlier.map(({ key }) => key).join(''), 'bcdef');
});

void test('only a plain name reaches the command that is run', () => {
  assert.equal(editCommand('cpp_fused_0:2', 3), '%edit_kernel cpp_fused_0:2 3');
  for (const name of ['k\nimport os', 'k\n', '$k', '{k}', '-q', '']) {
    assert.equal(editCommand(name, 3), undefined);
  }
  assert.equal(editCommand('k', null), undefined);
});

void test('a kernel is named as %edit_kernel names it, if that can open it', () => {
  const first = variant.kernels.find(isGenerated);
  assert.ok(first);
  const other = { ...first, code_hash: 'other' };
  const run = { ...report, number: 1, variants: [variant, { ...variant, kernels: [other] }] };
  assert.deepEqual(
    [first, other].map((kernel) => editableName(run, kernel)),
    [first.name, `${first.name}:2`],
  );
  const unfit: Partial<Kernel>[] = [{ is_users: true }, { language: 'metal' }];
  for (const change of unfit) assert.equal(editableName(run, { ...first, ...change }), undefined);
  assert.equal(editableName({ ...run, step: null }, first), undefined);
});

void test('runs of one number get two names, and none is compared with its own copy', () => {
  const made = (key: string, fields: object): Run => ({
    key,
    cell: '',
    data: { ...report, id: key, number: 1, ...fields },
  });
  const old = made('old', { created: '2026-01-01T12:00:00Z', eager: { median_s: 9 } });
  const now = made('now', { created: '2026-03-01T12:00:00Z' });
  const runs = [old, now, made('copy', { kind: 'kernels' })];
  assert.equal(new Set(distinctTitles(runs).values()).size, 3);
  assert.deepEqual(
    comparableRuns(runs, now).map((run) => run.report.id),
    ['old'],
  );
});
