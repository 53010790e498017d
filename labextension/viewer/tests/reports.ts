import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';

import type { Report, Variant } from '../src/generated/model';
import { readReport } from '../src/report/read';

export function storedText(name: string): string {
  return readFileSync(new URL(`../../../tests/reports/${name}.json`, import.meta.url), 'utf8');
}

/** A report that a release wrote, and its first variant. */
export function stored(name: string): { report: Report; variant: Variant } {
  const { report, error } = readReport(storedText(name));
  assert.ok(report?.variants[0], error);
  return { report, variant: report.variants[0] };
}
