import {
  count,
  dotted,
  errorShare,
  scientific,
  seconds,
  size,
  threeDigits,
  whole,
} from '../../format';
import { LABELS } from '../../generated/labels';
import type { Report, Timing, Variant } from '../../generated/model';
import { accuracyLabel, counts, sidesOf, type Tone } from '../../report/status';

interface Fact {
  label: string;
  value: string;
  detail?: string | false;
  tone?: Tone;
}

/** What else decides whether to compile. A figure that was not measured has no tile. */
export function Facts({ report, variant }: { report: Report; variant: Variant }) {
  const facts = [...costs(report, variant), ...soundness(variant)];
  if (counts(variant)) facts.push(...gains(report, variant));
  if (facts.length === 0) return null;
  return (
    <dl class="facts">
      {facts.map(({ label, value, detail, tone }) => (
        <div key={label}>
          <dt>{label}</dt>
          <dd class={tone}>{value}</dd>
          {detail && <dd class="muted">{detail}</dd>}
        </div>
      ))}
    </dl>
  );
}

function* costs({ loop, variants }: Report, variant: Variant): Iterable<Fact> {
  const { compile_s, cache_hit, break_even_calls } = variant;
  if (compile_s !== null) {
    const detail = cache_hit !== null && (cache_hit ? 'cache hit' : 'cache miss');
    yield { label: 'Compile time', value: seconds(compile_s), detail };
  }
  if (loop?.speedup != null && variant === variants[0]) {
    const passes = loop.break_even_passes;
    if (passes !== null) yield { label: 'Pays back after', value: count(passes, 'pass', 'passes') };
  } else if (break_even_calls !== null && counts(variant)) {
    yield { label: 'Pays back after', value: count(break_even_calls, 'call') };
  }
}

function* soundness({ accuracy, graphs, graph_breaks, recompiles }: Variant): Iterable<Fact> {
  if (accuracy) {
    const { passed, max_abs_error, traded_error } = accuracy;
    yield {
      label: 'Answer',
      value: accuracyLabel(accuracy),
      detail:
        traded_error !== null
          ? `error ${errorShare(traded_error)}`
          : max_abs_error !== null && `max error ${scientific(max_abs_error)}`,
      tone: passed === null ? 'warning' : passed ? 'good' : 'bad',
    };
  }
  if (graphs > 0) {
    const stops = dotted(
      graph_breaks.length > 0 && count(graph_breaks.length, 'break'),
      recompiles.length > 0 && count(recompiles.length, 'recompile'),
    );
    yield {
      label: 'Graphs',
      value: whole(graphs),
      detail: stops || 'no breaks',
      tone: stops ? 'warning' : 'neutral',
    };
  }
}

function* gains(report: Report, variant: Variant): Iterable<Fact> {
  const { eager } = report;
  const name = sidesOf(report, variant).before;
  const figures = [
    [LABELS.figure.tokens, (timing) => timing.tokens_per_s, threeDigits],
    [LABELS.figure.launches, (timing) => timing.split?.launches, whole],
    [LABELS.figure.peak_memory, (timing) => timing.peak_memory_bytes, size],
  ] satisfies [string, (timing: Timing) => number | null | undefined, unknown][];
  for (const [label, read, format] of figures) {
    const [before, after] = [eager && read(eager), read(variant)];
    if (after != null) {
      yield { label, value: format(after), detail: before != null && `${name} ${format(before)}` };
    }
  }
}
