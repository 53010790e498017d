import type { Report } from '../generated/model';

/** Fill in the fields that an older report lacks, as `compile_magic/report/migrations.py` does. */
export function upgrade(report: Report): void {
  for (const result of report.sweep?.points.flatMap((point) => point.results) ?? []) {
    // Before the field, these fixed words were the only record of it.
    if (result.checked === null && result.summary.includes(', not checked')) result.checked = false;
  }
}
