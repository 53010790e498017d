import { useMemo, useState } from 'preact/hooks';

import { count, place, whole } from '../../format';
import { LABELS } from '../../generated/labels';
import type { Kernel, Report, Variant } from '../../generated/model';
import {
  isGenerated,
  listKernels,
  type Filter,
  type Focus,
  type Order,
} from '../../report/kernels';
import { sourceRows } from '../../report/source';
import { largest } from '../../scale';
import { Select, Toggles, type Choice } from '../../widgets/choices';
import { Icon } from '../../widgets/icon';
import { ListBox } from '../../widgets/list-box';
import { KernelDetail } from './detail';
import { KernelRow } from './row';
import { SourcePane } from './source';

const ORDERS: Choice<Order>[] = [
  { value: 'code', label: 'Code first' },
  { value: 'time', label: 'By time' },
  { value: 'launch', label: 'By launch' },
  { value: 'calls', label: 'By calls' },
  { value: 'name', label: 'By name' },
];
const KINDS: Choice<Filter['kind']>[] = [
  { value: 'generated', label: 'Generated' },
  { value: 'library', label: 'Library' },
];
const PHASES = (['forward', 'backward', 'optimizer'] as const).map((value) => ({
  value,
  label: LABELS.figure[value],
}));

interface Props {
  report: Report;
  variant: Variant;
  chosen: Kernel | undefined;
  onChoose: (kernel: Kernel) => void;
  focus: Focus | null;
  onFocus: (focus: Focus | null) => void;
}

/** The kernel list, the source and the chosen kernel. A line lists its kernels; a kernel lights its lines. */
export function Kernels(props: Props) {
  const { report, variant, chosen, onChoose, focus, onFocus } = props;
  const { kernels } = variant;
  const slowest = useMemo(() => largest(kernels.map((kernel) => kernel.time_s)), [kernels]);
  const phases = useMemo(
    () => PHASES.filter(({ value }) => kernels.some(({ phase }) => phase === value)),
    [kernels],
  );
  const source = useMemo(() => sourceRows(report, variant), [report, variant]);
  const [query, setQuery] = useState('');
  const [kind, setKind] = useState<Filter['kind']>(null);
  const [phase, setPhase] = useState<Filter['phase']>(null);
  const [order, setOrder] = useState<Order>(slowest > 0 ? 'time' : 'launch');

  const shown = useMemo(
    () => listKernels(kernels, { query, kind, phase, focus }, order),
    [kernels, query, kind, phase, focus, order],
  );
  // With no times to tell the slowest by, the view opens on a kernel that has code to read.
  const first = slowest > 0 ? shown[0] : (shown.find(isGenerated) ?? shown[0]);
  const selected = chosen && shown.includes(chosen) ? chosen : first;

  return (
    <div class={source.length > 0 ? 'workbench with-source' : 'workbench'}>
      <div class="pane list-pane">
        <div class="toolbar">
          <input
            type="search"
            class="grow"
            aria-label="Search kernels"
            placeholder="Search names, ops, modules"
            value={query}
            onInput={(event) => setQuery(event.currentTarget.value)}
          />
          <Select label="Sort" choices={ORDERS} value={order} onChange={setOrder} />
          <div class="filters">
            <Toggles label="Kind" choices={KINDS} value={kind} onChange={setKind} />
            {phases.length > 1 && (
              <Toggles label="Phase" choices={phases} value={phase} onChange={setPhase} />
            )}
            {focus && <FocusChip focus={focus} onClear={() => onFocus(null)} />}
            <span class={shown.length < kernels.length ? 'muted tally' : 'unseen'} role="status">
              {whole(shown.length)} of {count(kernels.length, 'kernel')}
            </span>
          </div>
        </div>
        <ListBox
          label="Kernels"
          items={shown}
          rowHeight={44}
          selected={selected}
          onSelect={onChoose}
        >
          {(kernel) => <KernelRow kernel={kernel} slowest={slowest} />}
        </ListBox>
      </div>
      <div class="pane kernel-pane">
        {selected ? (
          <KernelDetail report={report} kernel={selected} />
        ) : (
          <p class="empty">No kernel matches.</p>
        )}
      </div>
      {source.length > 0 && (
        <SourcePane
          report={report}
          rows={source}
          kernel={selected}
          focus={focus}
          onFocus={onFocus}
        />
      )}
    </div>
  );
}

function FocusChip({ focus, onClear }: { focus: Focus; onClear: () => void }) {
  const label =
    'module' in focus ? focus.module : place(focus.file.split('/').pop() ?? '', focus.line);
  return (
    <button type="button" class="chip" aria-label={`Clear the filter: ${label}`} onClick={onClear}>
      <span class="clipped">{label}</span>
      <Icon name="close" />
    </button>
  );
}
