/** What a variant's kernels can be compared with. */
import { dotted } from '../format';
import type { Report, Variant } from '../generated/model';
import type { NamedRun } from './runs';

export interface Baseline extends NamedRun {
  variant: Variant;
}

/** The likeliest first: its cell's earlier runs, its run's other variants, then the other runs. */
export function baselinesFor(
  report: Report,
  own: Variant,
  others: readonly NamedRun[],
): Baseline[] {
  if (own.kernels.length === 0) return [];
  // One edited kernel against a whole model is no comparison.
  const isEdit = ({ baseline }: Report) => baseline === 'original';
  const alike = others.filter((run) => isEdit(run.report) === isEdit(report));
  const runs = [
    ...alike.filter((run) => run.isEarlier),
    { label: '', report },
    ...alike.filter((run) => !run.isEarlier),
  ];
  const isNamesake = ({ label }: Variant) => Number(label === own.label);
  return runs.flatMap((run) =>
    run.report.variants
      .filter((variant) => variant !== own && variant.kernels.length > 0)
      .sort((a, b) => isNamesake(b) - isNamesake(a))
      .map((variant) => ({ ...run, variant, label: variantTitle(run, variant) })),
  );
}

export function variantTitle({ label, report }: NamedRun, variant: Variant | undefined): string {
  return dotted(label, report.variants.length > 1 && variant?.label);
}
