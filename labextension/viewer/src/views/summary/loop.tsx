import { count, dotted, percent, seconds } from '../../format';
import { LABELS } from '../../generated/labels';
import type { Latencies, LoaderTrial, Loop, LoopPart, Report, Stream } from '../../generated/model';
import { Bar, Notice, Section } from '../../widgets/parts';
import { SourceLink } from '../../widgets/source-link';
import { Table, type Column } from '../../widgets/table';

/** Where the time of a pass goes, each part with its line. */
export function LoopAccount({ report, loop }: { report: Report; loop: Loop }) {
  const columns: Column<LoopPart>[] = [
    {
      title: 'Part',
      cell: ({ kind, origin }) => (
        <>
          {LABELS.part[kind]} <SourceLink report={report} at={origin} />{' '}
          <code class="muted">{origin.code.slice(0, 60)}</code>
        </>
      ),
    },
    {
      title: 'Chart',
      kind: 'bars',
      cell: (part) => (
        <Bar
          value={part.seconds}
          full={loop.seconds}
          kind={part.kind === 'step' ? 'compiled' : 'eager'}
        />
      ),
    },
    { title: 'Time', kind: 'figure', cell: (part) => seconds(part.seconds) },
    { title: 'Share', kind: 'figure', cell: (part) => percent(part.seconds / loop.seconds) },
  ];
  const causes = loop.recompiles.map((cause) => LABELS.recompile[cause]).join(' and ');
  const caption = dotted(
    causes && `The run will compile again for ${causes}`,
    loop.cold_compile_s !== null &&
      `The pay-back counts ${seconds(loop.cold_compile_s)} of compiling, from cold`,
  );
  return (
    <Section
      title="A pass of the loop"
      hint={`${seconds(loop.seconds)}, the mean of ${count(loop.passes, 'pass', 'passes')} as the program ran them`}
    >
      <div class="stack">
        <Table label="A pass of the loop" columns={columns} rows={loop.parts} />
        {caption && <small class="caption">{caption}</small>}
        {loop.loaders.length > 0 && <Table label="Loaders" columns={LOADER} rows={loop.loaders} />}
        {loop.stream && <Requests stream={loop.stream} />}
      </div>
    </Section>
  );
}

const LOADER: Column<LoaderTrial>[] = [
  {
    title: 'A loader of ours, on your dataset',
    cell: (trial) => dotted(count(trial.num_workers, 'worker'), trial.pin_memory && 'pinned'),
  },
  { title: 'A batch every', kind: 'figure', cell: (trial) => seconds(trial.batch_s) },
];

function Requests({ stream }: { stream: Stream }) {
  const { eager, compiled, restart_s } = stream;
  const rows: [string, Latencies][] = [[LABELS.baseline.eager, eager]];
  if (compiled) rows.push(['compiled', compiled]);
  const columns: Column<[string, Latencies]>[] = [
    { title: count(stream.requests, 'request'), cell: ([name]) => name },
    { title: 'Median', kind: 'figure', cell: ([, times]) => seconds(times.median_s) },
    { title: '99th percentile', kind: 'figure', cell: ([, times]) => seconds(times.p99_s) },
    { title: 'Worst', kind: 'figure', cell: ([, times]) => seconds(times.worst_s) },
  ];
  return (
    <>
      <Table label="Requests" columns={columns} rows={rows} />
      {!compiled && (
        <Notice tone="warning">
          Over all of the requests, compiled: {LABELS.status[stream.status]}.
        </Notice>
      )}
      {restart_s !== null && (
        <small class="caption">
          A restart takes {seconds(restart_s)} to be warm, from the disk’s caches.
        </small>
      )}
    </>
  );
}
