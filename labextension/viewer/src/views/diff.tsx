import { useMemo, useState } from 'preact/hooks';

import { dotted, orDash, seconds, whole } from '../format';
import type { Kernel, KernelChange, Report, Variant } from '../generated/model';
import { variantTitle, type Baseline } from '../report/baselines';
import { compareKernels, differsInShapesAlone } from '../report/diff';
import type { NamedRun } from '../report/runs';
import { counts, whyNoSpeedup } from '../report/status';
import { Select, Toggles } from '../widgets/choices';
import { ListBox } from '../widgets/list-box';
import { ChangedCode } from './changed-code';
import { KernelName } from './kernels/row';

type Change = KernelChange['change'];
const CHANGES: Change[] = ['changed', 'added', 'gone', 'same'];

interface Props {
  run: NamedRun;
  variant: Variant | undefined;
  baselines: Baseline[];
}

/** Kernels added, gone and changed since another run: the report's own diff, or one made here. */
export function DiffView({ run, variant, baselines }: Props) {
  const { report } = run;
  const [picked, setPicked] = useState<Variant | null>(null);
  const baseline =
    baselines.find((each) => each.variant === picked) ?? (report.diff ? undefined : baselines[0]);
  const before = baseline?.variant;
  const earlier = baseline?.report ?? report;
  const changes = useMemo(() => {
    const all =
      before && variant ? compareKernels(before.kernels, variant.kernels) : report.diff?.changes;
    const rank = (each: KernelChange) =>
      differsInShapesAlone(each, earlier, report)
        ? CHANGES.indexOf('gone') + 0.5
        : CHANGES.indexOf(each.change);
    return (all ?? []).toSorted((a, b) => rank(a) - rank(b));
  }, [report, earlier, variant, before]);

  const [only, setOnly] = useState<Change | null>(null);
  const [chosen, setChosen] = useState<KernelChange | undefined>(undefined);
  const shown = useMemo(() => changes.filter((c) => !only || c.change === only), [changes, only]);
  const selected = chosen && shown.includes(chosen) ? chosen : shown[0];
  const total = (side: 'before' | 'after') =>
    orDash(changes.reduce((sum, each) => sum + (each[side]?.time_s ?? 0), 0) || null, seconds);
  const warnings = baseline
    ? caveats(report, variant, baseline)
    : report.notes.filter((note) => note.level === 'warning').map((note) => note.text);

  return (
    <div class="workbench diff">
      <div class="pane list-pane">
        <div class="toolbar">
          <label class="field grow">
            Since
            <Select
              label="Compare with"
              choices={[
                ...(report.diff ? [{ value: null, label: report.diff.before }] : []),
                ...baselines.map((each) => ({ value: each.variant, label: each.label })),
              ]}
              value={before ?? null}
              onChange={setPicked}
            />
          </label>
          <Toggles
            label="Kind of change"
            choices={CHANGES.map((change) => ({
              value: change,
              label: change,
              badge: whole(changes.filter((each) => each.change === change).length),
            }))}
            value={only}
            onChange={setOnly}
          />
          <p class="muted">
            {dotted(
              before && variant && stopsSince(before, variant),
              `Kernel time ${total('before')} → ${total('after')}`,
            )}
          </p>
          {warnings.map((text, i) => (
            <p key={i} class="warning">
              {text}
            </p>
          ))}
        </div>
        <ListBox
          label="Changes"
          items={shown}
          rowHeight={44}
          selected={selected}
          onSelect={setChosen}
        >
          {(each) => <ChangeRow change={each} />}
        </ListBox>
      </div>
      <div class="pane kernel-pane">
        {selected ? (
          <ChangedCode
            change={selected}
            earlier={baseline ?? { report, label: report.diff?.before ?? '' }}
            later={{
              report,
              label: baseline ? variantTitle(run, variant) : (report.diff?.after ?? ''),
            }}
          />
        ) : (
          <p class="empty">No kernel is of this kind.</p>
        )}
      </div>
    </div>
  );
}

/** Why the times of a diff made here may mislead. A report's own diff says so in its notes. */
function caveats(report: Report, variant: Variant | undefined, baseline: Baseline): string[] {
  const texts = [baseline.variant, variant].flatMap((each) =>
    each && !counts(each)
      ? `The times of ${each.label} are no speed-up: ${whyNoSpeedup(each)}.`
      : [],
  );
  const [then, now] = [baseline.report, report].map((each) => each.environment.device_name);
  return then === now ? texts : [...texts, 'The runs were made on different devices.'];
}

function ChangeRow({ change: { change, before, after } }: { change: KernelChange }) {
  const kernel = after ?? before;
  const time = (side: Kernel | null) => orDash(side?.time_s, seconds);
  return (
    <div class="two-lines">
      <KernelName name={kernel?.name ?? ''} />
      <span class={`badge ${change}`}>{change}</span>
      <span class="muted">{dotted(kernel?.phase, kernel?.shapes)}</span>
      <span class="figure">
        {time(before)} → {time(after)}
      </span>
    </div>
  );
}

/** What a rewrite of the model was for, beside its kernels. */
function stopsSince(before: Variant, after: Variant): string {
  const figures: [string, (variant: Variant) => number][] = [
    ['Graph breaks', (variant) => variant.graph_breaks.length],
    ['Recompiles', (variant) => variant.recompiles.length],
    ['Graphs', (variant) => variant.graphs],
  ];
  return dotted(
    ...figures.map(
      ([name, read]) => read(before) !== read(after) && `${name} ${read(before)} → ${read(after)}`,
    ),
  );
}
