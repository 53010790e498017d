import type { ComponentChildren } from 'preact';
import { useLayoutEffect, useMemo, useState } from 'preact/hooks';

import { CodeView } from '../../code/code-view';
import { useHost } from '../../context';
import { count, dotted, percent, seconds, size } from '../../format';
import type { Fusion, Kernel, LaunchInfo, Report, Traffic } from '../../generated/model';
import { kernelDocument, stageDocument } from '../../report/documents';
import { editableName, isGenerated, languageLabel } from '../../report/kernels';
import { Select } from '../../widgets/choices';
import { Bar } from '../../widgets/parts';
import { SourceLink } from '../../widgets/source-link';
import { KernelName } from './row';

const MOST_ORIGINS = 12;

interface Props {
  report: Report;
  kernel: Kernel;
}

/** What a kernel costs, what it replaced, and its code at each stage. */
export function KernelDetail({ report, kernel }: Props) {
  const { editKernel, canEditKernel } = useHost();
  const [isLive, setLive] = useState(false);
  useLayoutEffect(() => canEditKernel?.(report, setLive), [canEditKernel, report]);
  const editable = isLive && editableName(report, kernel);
  // Kept by name, so that a reader of PTX stays in PTX from one kernel to the next.
  const [stageName, setStageName] = useState<string | null>(null);
  const stage = kernel.stages.find((each) => each.name === stageName);
  const document = useMemo(
    () => (stage ? stageDocument(report, stage, kernel) : kernelDocument(report, kernel)),
    [report, kernel, stage],
  );
  const { time_s, share, calls, launches, fusion } = kernel;
  const own = isGenerated(kernel) ? languageLabel(kernel) : 'Library call';

  return (
    <>
      <div class="kernel-facts">
        <h3>
          <KernelName name={kernel.name} />
        </h3>
        <p class="muted">
          {dotted(
            `${kernel.phase} ${kernel.category === 'other' ? '' : kernel.category}`,
            time_s !== null && seconds(time_s),
            share !== null && `${percent(share)} of the step`,
            calls !== null && count(calls, 'call'),
            launches !== null && launches !== calls && count(launches, 'launch', 'launches'),
          )}
        </p>
        <details open={!isGenerated(kernel)}>
          <summary>{fusion?.summary || 'Details'}</summary>
          <Details report={report} kernel={kernel} />
        </details>
      </div>
      <CodeView
        document={document}
        onEdit={editKernel && editable ? () => editKernel(report, editable) : undefined}
      >
        {kernel.stages.length === 0 ? (
          <h3>{own}</h3>
        ) : (
          <Select
            label="Stage"
            choices={[
              { value: null, label: own },
              ...kernel.stages.map((each) => ({ value: each.name, label: each.title })),
            ]}
            value={stage?.name ?? null}
            onChange={setStageName}
          />
        )}
        {kernel.launch && <span class="muted clipped extra">{describeLaunch(kernel.launch)}</span>}
      </CodeView>
    </>
  );
}

function Details({ report, kernel }: Props) {
  const { fusion, origins, launch, bandwidth_bytes_per_s: bandwidth } = kernel;
  const ceiling = report.environment.bandwidth_bytes_per_s;
  const modules = new Set(origins.flatMap((origin) => origin.module ?? []));
  const rows: Record<string, ComponentChildren> = {
    [fusion ? 'Replaces' : 'Ops']: tally(fusion?.eager_ops ?? kernel.ops),
    Memory: fusion && <Memory fusion={fusion} />,
    Bandwidth: bandwidth !== null && (
      <>
        about {size(bandwidth)}/s
        {!!ceiling && `, ${percent(bandwidth / ceiling)} of this device's ${size(ceiling)}/s`}
        {!!ceiling && <Bar value={bandwidth} full={ceiling} kind="compiled" />}
      </>
    ),
    Tensors: kernel.shapes,
    Launch: launch && describeLaunch(launch),
    'On the device': kernel.device_kernels.join(', '),
    Modules: [...modules].join(', '),
    From: origins.length > 0 && (
      <span class="origins">
        {origins.slice(0, MOST_ORIGINS).map((origin, i) => (
          <SourceLink key={i} report={report} at={origin} />
        ))}
        {origins.length > MOST_ORIGINS && <span>and {origins.length - MOST_ORIGINS} more</span>}
      </span>
    ),
  };
  return (
    <dl class="properties">
      {Object.entries(rows).map(
        ([name, value]) =>
          value && (
            <div key={name}>
              <dt>{name}</dt>
              <dd>{value}</dd>
            </div>
          ),
      )}
    </dl>
  );
}

function Memory({ fusion: { before, after } }: { fusion: Fusion }) {
  const bytes = (traffic: Traffic) => traffic.bytes_read + traffic.bytes_written;
  const sides = [
    ['eager', before],
    ['compiled', after],
  ] as const;
  return (
    <>
      {sides.map(([side, traffic]) => (
        <div key={side}>
          {side}: {size(traffic.bytes_read)} read, {size(traffic.bytes_written)} written{' '}
          <span class="muted">in {count(traffic.passes, 'pass', 'passes')}</span>
          <Bar value={bytes(traffic)} full={Math.max(bytes(before), bytes(after))} kind={side} />
        </div>
      ))}
      <small>Estimated from tensor sizes.</small>
    </>
  );
}

/** `add, add, sin` reads `add ×2, sin`. */
function tally(ops: string[]): string {
  const times = new Map<string, number>();
  for (const op of ops) times.set(op, (times.get(op) ?? 0) + 1);
  return [...times].map(([op, n]) => (n > 1 ? `${op} ×${n}` : op)).join(', ');
}

function describeLaunch({ config, registers, spills, shared_bytes, vector_bits }: LaunchInfo) {
  return dotted(
    Object.entries(config)
      .map(([name, value]) => `${name}=${String(value)}`)
      .join(', '),
    registers !== null && count(registers, 'register'),
    spills !== null && count(spills, 'spill'),
    shared_bytes !== null && `${size(shared_bytes)} shared`,
    vector_bits !== null && (vector_bits ? `${vector_bits}-bit vectors` : 'not vectorised'),
  );
}
