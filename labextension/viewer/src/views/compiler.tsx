import { useMemo, useState } from 'preact/hooks';

import { CodeView } from '../code/code-view';
import { Python } from '../code/python';
import { dotted, percent, seconds, size } from '../format';
import type {
  CudaGraphs,
  GraphBreak,
  Kernel,
  Recompile,
  Report,
  Variant,
} from '../generated/model';
import { stageDocument } from '../report/documents';
import { isGenerated } from '../report/kernels';
import { Select } from '../widgets/choices';
import { Bar, Notice, Section, useFirst } from '../widgets/parts';
import { Sentence } from '../widgets/sentence';
import { SourceLink } from '../widgets/source-link';
import { Table } from '../widgets/table';

const GRAPH_STAGES = ['graph', 'post_grad', 'wrapper'];

interface Props {
  report: Report;
  variant: Variant;
}

export function hasCompilerDetails(variant: Variant): boolean {
  const { graph_breaks, recompiles, stages, compile_phases_s, cuda_graphs } = variant;
  const lists = [graph_breaks, recompiles, stages, Object.keys(compile_phases_s)];
  return cuda_graphs !== null || lists.some((list) => list.length > 0);
}

/** What stopped the compiler, what it cost, and the forms that the code took. */
export function Compiler({ report, variant }: Props) {
  return (
    <div class="page">
      <Stops title="Graph breaks" report={report} stops={variant.graph_breaks} />
      <Stops title="Recompiles" report={report} stops={variant.recompiles} />
      {variant.cuda_graphs && <CudaGraphsUse use={variant.cuda_graphs} />}
      <Phases variant={variant} />
      {variant.stages.length > 0 && <Stages report={report} variant={variant} />}
      <AbsentStages report={report} variant={variant} />
    </div>
  );
}

function Stops(props: { title: string; report: Report; stops: (GraphBreak | Recompile)[] }) {
  const [shown, more] = useFirst(props.stops, 10);
  if (shown.length === 0) return null;
  return (
    <Section title={props.title}>
      <ul class="stops" aria-label={props.title}>
        {shown.map((stop, i) => (
          <li key={i}>
            <p class="prose">
              {'guard' in stop ? (
                <>
                  A guard failed{stop.function && ` in ${stop.function}`}:{' '}
                  <code class="quote">{stop.guard}</code>
                </>
              ) : (
                <Sentence text={stop.reason} />
              )}
            </p>
            {stop.file !== null && (
              <p class="quoted">
                <SourceLink report={props.report} at={stop} />
                {stop.code && <Python text={stop.code.trim()} />}
              </p>
            )}
            {stop.hint && (
              <p class="prose muted">
                <Sentence text={stop.hint} />
              </p>
            )}
          </li>
        ))}
      </ul>
      {more}
    </Section>
  );
}

function CudaGraphsUse({ use: { used, reason, copied_bytes, copy_s } }: { use: CudaGraphs }) {
  const copies = dotted(!!copied_bytes && size(copied_bytes), !!copy_s && seconds(copy_s));
  return (
    <Section title="CUDA graphs">
      <Notice tone={used === null ? 'neutral' : used ? 'good' : 'warning'}>
        <p>
          <Sentence text={reason} />
        </p>
        {copies && <p class="muted">Inputs copied on each step: {copies}</p>}
      </Notice>
    </Section>
  );
}

function Phases({ variant }: { variant: Variant }) {
  const phases = Object.entries(variant.compile_phases_s);
  const total = phases.reduce((sum, [, time]) => sum + time, 0);
  if (total <= 0) return null;
  return (
    <Section title="Compile time" hint={variant.cache_hit ? 'Served from the cache.' : ''}>
      <Table
        label="Compile time by phase"
        rows={phases}
        columns={[
          { title: 'Phase', cell: ([name]) => name },
          {
            title: 'Chart',
            kind: 'bars',
            cell: ([, time]) => <Bar value={time} full={total} kind="compiled" />,
          },
          { title: 'Time', kind: 'figure', cell: ([, time]) => seconds(time) },
          { title: 'Share', kind: 'figure', cell: ([, time]) => percent(time / total) },
        ]}
      />
    </Section>
  );
}

/** A large model's graphs are stored only on request, to keep its notebook small. */
function AbsentStages({ report, variant }: Props) {
  const absent = GRAPH_STAGES.filter((name) => !variant.stages.some((each) => each.name === name));
  const isCompilers = (kernel: Kernel) => isGenerated(kernel) && !kernel.is_users;
  if (report.baseline === 'original') return null;
  if (absent.length === 0 || !variant.kernels.some(isCompilers)) return null;
  const run = report.number === null ? '' : ` ${report.number}`;
  const command = variant === report.variants[0] ? `%show_kernels${run}` : '%%compile_bench';
  return (
    <p class="muted">
      <Sentence
        text={`Stages that this report does not hold: ${absent.join(', ')}. \`${command} --stage ${absent[0] ?? ''}\` adds one.`}
      />
    </p>
  );
}

function Stages({ report, variant: { stages } }: Props) {
  const [stage, setStage] = useState(stages[0]);
  const document = useMemo(() => (stage ? stageDocument(report, stage) : null), [report, stage]);
  return (
    <Section title="Stages" hint="A kernel's own stages are beside its code.">
      <div class="framed">
        <CodeView document={document}>
          <Select
            label="Stage"
            choices={stages.map((each) => ({ value: each, label: each.title }))}
            value={stage}
            onChange={setStage}
          />
        </CodeView>
      </div>
    </Section>
  );
}
