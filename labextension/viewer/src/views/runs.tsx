import { useMemo } from 'preact/hooks';

import type { Report } from '../generated/model';
import type { Place } from '../host';
import { readReport } from '../report/read';
import { comparableRuns, distinctTitles, type Run } from '../report/runs';
import { headlineOf } from '../report/status';
import { Icon } from '../widgets/icon';
import { ListBox } from '../widgets/list-box';
import { Boundary, Mark, Notice } from '../widgets/parts';
import { Sentence } from '../widgets/sentence';
import { Snippet } from '../widgets/snippet';
import { ReportView } from './report';

interface Props {
  runs: readonly Run[];
  chosen: Run | undefined;
  /** Where the chosen run opens. */
  start: Place;
  /** Changes when the run must open afresh at `start`. */
  visit: number;
  onChoose: (run: Run) => void;
  onMove: (place: Place) => void;
  onReveal: ((run: Run) => void) | undefined;
}

/** A notebook's runs, and one of them in full. */
export function Runs({ runs, chosen, start, visit, onChoose, onMove, onReveal }: Props) {
  const titles = useMemo(() => distinctTitles(runs), [runs]);
  if (!chosen) return <HowToStart />;
  const { report, error } = readReport(chosen.data);
  return (
    <div class="runs">
      <ListBox label="Runs" items={runs} rowHeight={44} selected={chosen} onSelect={onChoose}>
        {(run) => <RunRow run={run} titles={titles} />}
      </ListBox>
      <div class="run">
        <Boundary key={visit}>
          {report ? (
            <ReportView
              report={report}
              title={titles.get(report)}
              isPanel
              start={start}
              others={comparableRuns(runs, chosen)}
              onMove={onMove}
              onReveal={onReveal && (() => onReveal(chosen))}
            />
          ) : (
            <div class="page">
              <Notice tone="bad">{error}</Notice>
            </div>
          )}
        </Boundary>
      </div>
    </div>
  );
}

function RunRow({ run, titles }: { run: Run; titles: Map<Report, string> }) {
  const { report, error } = readReport(run.data);
  const { answer, tone } = report ? headlineOf(report) : { answer: error, tone: 'bad' as const };
  const title = report ? titles.get(report) : 'Unreadable report';
  return (
    <div class={run.replacedBy ? 'run-row replaced' : 'run-row'}>
      <Mark tone={tone} />
      <div class="two-lines">
        <strong title={title}>{title}</strong>
        <code class="figure muted">{run.replacedBy ? 'earlier' : run.cell}</code>
        <span class="muted">
          <Sentence text={answer} />
        </span>
      </div>
    </div>
  );
}

const FIRST_CELLS = ['%load_ext compile_magic', '%%compile_bench\nmodel(x)'];

function HowToStart() {
  return (
    <div class="page start">
      <Icon name="kernels" />
      <h2>No runs in this notebook yet</h2>
      <p>Load the magics, then put one above the cell that calls your model:</p>
      {FIRST_CELLS.map((cell, i) => (
        <Snippet key={cell} label={`cell ${i + 1}`} text={cell} />
      ))}
      <p class="muted">
        If you call <code>torch.compile</code> yourself, <code>%show_kernels</code> shows what it
        made.
      </p>
    </div>
  );
}
