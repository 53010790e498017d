import { count, orDash, percent, size, whole } from '../../format';
import type { Kernel, KernelChange, Report } from '../../generated/model';
import { Section } from '../../widgets/parts';
import { Table } from '../../widgets/table';
import { ChangedCode } from '../changed-code';

type Figure = [name: string, read: (kernel: Kernel) => number | null | undefined, Format];
type Format = (value: number) => string;

/** What `%%try_kernel` changed in a kernel, and what that did to its use of the device. */
export function KernelEdit({ report, change }: { report: Report; change: KernelChange }) {
  const ceiling = report.environment.bandwidth_bytes_per_s;
  const figures: Figure[] = [
    ['Bandwidth', (kernel) => kernel.bandwidth_bytes_per_s, (value) => `${size(value)}/s`],
    [
      `Share of this device's ${size(ceiling ?? 0)}/s`,
      ({ bandwidth_bytes_per_s: used }) => (ceiling && used ? used / ceiling : null),
      percent,
    ],
    ['Registers', (kernel) => kernel.launch?.registers, whole],
    ['Spills', (kernel) => kernel.launch?.spills, whole],
    ['Shared memory', (kernel) => kernel.launch?.shared_bytes, size],
    ['Vectors', (kernel) => kernel.launch?.vector_bits, (bits) => count(bits, 'bit')],
  ];
  const sides = [change.before, change.after];
  const settings = new Set(sides.flatMap((kernel) => Object.keys(kernel?.launch?.config ?? {})));
  const rows = [
    ...figures.map(([name, read, format]) => [
      name,
      ...sides.map((kernel) => orDash(kernel && read(kernel), format)),
    ]),
    ...[...settings].map((name) => [
      name,
      ...sides.map((kernel) => String(kernel?.launch?.config[name] ?? '–')),
    ]),
  ].filter(([, before, after]) => before !== '–' || after !== '–');
  return (
    <Section title="The edit">
      <div class="stack">
        <div class="framed short">
          <ChangedCode
            change={change}
            earlier={{ report, label: report.diff?.before ?? '' }}
            later={{ report, label: report.diff?.after ?? '' }}
          />
        </div>
        {rows.length > 0 && (
          <Table
            label="The original and the edit"
            rows={rows}
            columns={[
              { title: 'Figure', cell: (row) => row[0] },
              { title: 'Original', kind: 'figure', cell: (row) => row[1] },
              { title: 'Edit', kind: 'figure', cell: (row) => row[2] },
            ]}
          />
        )}
      </div>
    </Section>
  );
}
