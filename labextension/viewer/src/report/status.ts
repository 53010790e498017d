import { partsOf } from '../format';
import { LABELS } from '../generated/labels';
import type { Accuracy, Report, SweepResult, Trial, Variant } from '../generated/model';

export type Tone = 'good' | 'warning' | 'bad' | 'neutral';
type Result = Pick<Variant, 'status' | 'verdict' | 'speedup' | 'speedup_interval'> &
  Partial<Pick<Variant, 'accuracy' | 'hits_recompile_limit'> & Pick<SweepResult, 'checked'>>;

export const STATUS_LABELS: Record<Variant['status'], string> = LABELS.status;

export function checkLabel(passed: boolean | null): string {
  return LABELS.check[passed === null ? 'unchecked' : passed ? 'passed' : 'failed'];
}

/** An answer that `--max-error` let change does not match: it is within the limit. */
export function accuracyLabel({ passed, traded_error }: Pick<Accuracy, 'passed' | 'traded_error'>) {
  return passed && traded_error !== null ? LABELS.check.traded : checkLabel(passed);
}

/** What `Report.eager` times. */
export function baselineName({ baseline, variants }: Report): string {
  if (baseline === 'original') return LABELS.baseline.original;
  // The debug backend has the baseline's name.
  const isTaken = variants.some(({ label }) => label === 'eager');
  return LABELS.baseline[isTaken ? 'beside_eager_backend' : 'eager'];
}

/** Short names for `Report.eager` and a variant, side by side. */
export function sidesOf({ baseline }: Report, { backend }: Variant) {
  if (baseline === 'original') return { before: LABELS.baseline.original, after: 'edit' };
  return { before: LABELS.baseline.eager, after: backend === 'none' ? 'uncompiled' : 'compiled' };
}

/** Whether a result has a speed-up although its answer could not be checked. */
export function isUnchecked(result: Result): boolean {
  return result.checked === false || result.accuracy?.passed === null;
}

/** Whether compiled code ran, goes on running and was not wrong. Only then is a gain a gain. */
export function counts(result: Pick<Result, 'status' | 'hits_recompile_limit'>): boolean {
  return (result.status === 'ok' || result.status === 'partial') && !result.hits_recompile_limit;
}

/** The speed-up that may be shown, whatever the report claims. */
export function speedupOf(result: Result): number | null {
  return counts(result) && result.speedup !== null && result.speedup > 0 ? result.speedup : null;
}

/** What stands in place of a speed-up. */
export function whyNoSpeedup(result: Result): string {
  return result.hits_recompile_limit ? LABELS.gain.not_lasting : STATUS_LABELS[result.status];
}

export function intervalOf(result: Result): [number, number] | null {
  const [low, high] = result.speedup_interval ?? [];
  return counts(result) && low !== undefined && high !== undefined ? [low, high] : null;
}

/** Green is for a gain whose answer was not in doubt, as in the static views. */
export function toneOf(result: Result): Tone {
  if (!counts(result)) return result.hits_recompile_limit ? 'warning' : 'bad';
  if (result.verdict === 'faster') return isUnchecked(result) ? 'neutral' : 'good';
  return result.verdict === 'slower' ? 'warning' : 'neutral';
}

/** A trial's outcome in words, as `Trial.standing` chooses them. */
export function outcomeLabel({ outcome, is_rung, spent_s }: Trial): string {
  if (outcome === 'slower' && is_rung) return LABELS.outcome.built_on;
  return LABELS.outcome[outcome === 'skipped' && spent_s ? 'stopped' : outcome];
}

/** Whether the tuner found nothing that beats eager. */
export function staysEager({ tuning }: Report): boolean {
  return tuning?.winner === null;
}

/** A summary's answer and the details that follow it, with the colour that it deserves. */
export function headlineOf(report: Report, variant: Variant | undefined = report.variants[0]) {
  const isFirst = variant === report.variants[0];
  const text = (isFirst && report.summary) || variant?.summary || '';
  const [answer, ...details] = partsOf(text);
  // These summaries are not the variant's verdict, so they do not take its colour.
  const isOwn =
    isFirst && (report.kind === 'kernels' || report.sweep !== null || staysEager(report));
  const isMended = isFirst && !!variant && !counts(variant) && !!report.as_typed?.accuracy?.passed;
  const tone = !variant || isMended || (isOwn && counts(variant)) ? 'neutral' : toneOf(variant);
  return { answer: answer || (variant ? STATUS_LABELS[variant.status] : 'Report'), details, tone };
}
