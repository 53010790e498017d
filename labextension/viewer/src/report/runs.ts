/** A notebook's runs: what each is called, and which to compare it with. */
import type { Report } from '../generated/model';
import { readReport } from './read';

/** One output of a notebook that holds a report, or held it. */
export interface Run {
  /** Unique in the list, and stable while the output lives. A rerun's output gets a new key. */
  key: string;
  /** Untrusted. Pass the same object while it is unchanged, and it is validated only once. */
  data: unknown;
  /** Where it is, such as `In [3]`. */
  cell: string;
  /** For a run that a rerun has replaced: the key of the run that its cell holds now. */
  replacedBy?: string | undefined;
}

export interface NamedRun {
  label: string;
  report: Report;
  /** Whether the cell of the run that it is compared with held it before. */
  isEarlier?: boolean;
}

/** What was compiled, in the user's words. */
export function subjectOf(report: Report): string | undefined {
  return report.name ?? report.step?.compiled.join(', ');
}

export function titleOf(report: Report): string {
  const subject = subjectOf(report);
  const number = report.number === null ? 'Run' : `Run ${report.number}`;
  const title = subject ? `${number}: ${subject}` : number;
  return report.kind === 'kernels' ? `${title} (kernels)` : title;
}

/** When a report was made, in the reader's time zone. */
export function madeAt({ created }: Report, format: Intl.DateTimeFormatOptions): string {
  const date = new Date(created);
  return Number.isNaN(date.getTime()) ? '' : date.toLocaleString('en-GB', format);
}

const DISTINCTIONS: ((report: Report) => string)[] = [
  (report) => madeAt(report, { day: 'numeric', month: 'short' }),
  (report) => madeAt(report, { timeStyle: 'short' }),
  (report) => madeAt(report, { dateStyle: 'medium', timeStyle: 'medium' }),
];

/** Numbers start again with each kernel, so runs of one title are told apart by their times. */
export function distinctTitles(runs: readonly Run[]): Map<Report, string> {
  const namesakes = new Map<string, Report[]>();
  for (const report of runs.flatMap(({ data }) => readReport(data).report ?? [])) {
    const title = titleOf(report);
    namesakes.set(title, [...(namesakes.get(title) ?? []), report]);
  }
  const titles = new Map<Report, string>();
  for (const [title, reports] of namesakes) {
    const kinds = (by: (report: Report) => string) => new Set(reports.map(by)).size;
    const ids = kinds(({ id }) => id);
    const tell = DISTINCTIONS.find((by) => kinds(by) >= ids) ?? (({ id }) => id.slice(0, 6));
    for (const report of reports) {
      titles.set(report, ids > 1 ? `${title}, ${tell(report)}` : title);
    }
  }
  return titles;
}

/** `%show_kernels` copies a run under a new id. Its number may repeat, but not with its times. */
function isSameRun(a: Report, b: Report): boolean {
  if (a.id === b.id) return true;
  if (a.number === null || a.number !== b.number) return false;
  const measured = ({ eager, variants }: Report) => eager?.median_s ?? variants[0]?.compile_s;
  return (a.kind === 'kernels' || b.kind === 'kernels') && measured(a) === measured(b);
}

/** The run that an output shows: the one that it is a copy of, if that is in the list. */
function originalOf(run: Run, runs: readonly Run[]): Run {
  const { report } = readReport(run.data);
  const same = runs.filter((each) => {
    const other = readReport(each.data).report;
    return report && other && isSameRun(report, other);
  });
  return same.find((each) => readReport(each.data).report?.kind === 'bench') ?? same[0] ?? run;
}

/** The runs to list: a replaced copy of a run adds nothing. */
export function withoutOldCopies(runs: readonly Run[]): Run[] {
  const currentFirst = runs.toSorted((a, b) => Number(!!a.replacedBy) - Number(!!b.replacedBy));
  return runs.filter((run) => !run.replacedBy || originalOf(run, currentFirst) === run);
}

/** Each other run once: those above, nearest first, then those below. */
export function comparableRuns(runs: readonly Run[], chosen: Run): NamedRun[] {
  const own = originalOf(chosen, runs);
  const at = runs.indexOf(own);
  const titles = distinctTitles(runs);
  return [...runs.slice(0, at).reverse(), ...runs.slice(at + 1)].flatMap((run) => {
    const { report } = readReport(run.data);
    if (!report || originalOf(run, runs) !== run) return [];
    const isEarlier = run.replacedBy === (own.replacedBy ?? own.key) && runs.indexOf(run) < at;
    return { report, label: titles.get(report) ?? '', isEarlier };
  });
}
