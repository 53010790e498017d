import assert from 'node:assert/strict';
import { test } from 'node:test';

import type { Variant } from '../src/generated/model';
import {
  headlineOf,
  intervalOf,
  isUnchecked,
  speedupOf,
  toneOf,
  whyNoSpeedup,
} from '../src/report/status';
import { stored } from './reports';

const { report, variant } = stored('v1-cpu-resnet18');
const faster: Variant = { ...variant, verdict: 'faster', speedup: 2, speedup_interval: [1.9, 2.1] };

void test('code that is wrong or did not compile has no speed-up, whatever the report claims', () => {
  assert.deepEqual([speedupOf(faster), intervalOf(faster)], [2, [1.9, 2.1]]);
  for (const status of ['mismatch', 'failed', 'not_compiled'] as const) {
    const result = { ...faster, status };
    assert.deepEqual([speedupOf(result), intervalOf(result), toneOf(result)], [null, null, 'bad']);
  }
});

void test('code that torch will give up on has no speed-up, and says so', () => {
  const result = { ...faster, hits_recompile_limit: true };
  assert.deepEqual([speedupOf(result), toneOf(result)], [null, 'warning']);
  assert.equal(whyNoSpeedup(result), 'no lasting speed-up');
});

void test('only a gain whose answer was checked is green', () => {
  assert.ok(faster.accuracy);
  assert.equal(toneOf(faster), 'good');
  assert.equal(toneOf({ ...faster, accuracy: { ...faster.accuracy, passed: null } }), 'neutral');
  assert.equal(toneOf({ ...faster, checked: false }), 'neutral');
});

void test("a headline has its variant's colour, unless it is a list of kernels", () => {
  const run = { ...report, summary: 'Yes · soon', variants: [faster] };
  assert.deepEqual(headlineOf(run), { answer: 'Yes', details: ['soon'], tone: 'good' });
  assert.equal(headlineOf({ ...run, kind: 'kernels' }).tone, 'neutral');
});

void test('an older sweep learns which results were not checked', () => {
  const points = stored('v1-cpu-sweep').report.sweep?.points ?? [];
  assert.deepEqual(
    points.flatMap((point) => point.results.map(isUnchecked)),
    [true, true, false, false],
  );
});
