/** The source that a report points into. */
import type { Excerpt, Origin, Report, SourceFile, Variant } from '../generated/model';
import type { SourceLocation } from '../host';

export interface SourceLine {
  file: string;
  line: number;
  text: string;
  kernels: number;
  /** Null where no time was measured. */
  time: { eager_s: number; compiled_s: number } | null;
  /** The line before it in its file is not shown. */
  afterGap: boolean;
}

/** A line, or the heading of the file whose lines follow. */
export type SourceRow = SourceLine | { file: string; line: null };

export function lineKey({ file, line }: { file: string; line: number | null }): string {
  return `${line ?? ''}:${file}`;
}

function fileOf(report: Report, name: string): SourceFile | undefined {
  return Object.hasOwn(report.files, name) ? report.files[name] : undefined;
}

export function locate(
  report: Report,
  at: { file: string; line: number; code: string | null; cell_id?: string | null },
): SourceLocation {
  const file = fileOf(report, at.file);
  const holdsLine = ({ first_line, text }: Excerpt) =>
    at.line >= first_line && at.line < first_line + text.split('\n').length;
  return {
    file: at.file,
    line: at.line,
    code: at.code,
    excerpt: file?.excerpts.find(holdsLine) ?? null,
    cellId: at.cell_id ?? file?.cell_id ?? null,
    executionCount: file?.execution_count ?? null,
    path: file?.path ?? null,
  };
}

/** A line with its neighbours, as far as the report holds them, less the indent that they share. */
export function linesAround(report: Report, { file, line, code }: Origin): SourceLine[] {
  const blank = { file, kernels: 0, time: null, afterGap: false };
  const near = (fileOf(report, file)?.excerpts ?? [])
    .flatMap(({ first_line, text }) =>
      text.split('\n').map((each, i) => ({ ...blank, line: first_line + i, text: each })),
    )
    .filter((each) => Math.abs(each.line - line) <= 1);
  return near.length > 0 ? inOrder(near) : [{ ...blank, line, text: code }];
}

/** Every file that a variant's kernels came from, the user's cells first. */
export function sourceRows(report: Report, variant: Variant): SourceRow[] {
  const files = new Map<string, Map<number, SourceLine>>();
  const blank = { kernels: 0, time: null, afterGap: false };

  function lineAt({ file, line, code }: Origin): SourceLine {
    let lines = files.get(file);
    if (!lines) {
      lines = new Map();
      files.set(file, lines);
      for (const { first_line, text } of fileOf(report, file)?.excerpts ?? []) {
        for (const [i, each] of text.trimEnd().split('\n').entries()) {
          lines.set(first_line + i, { file, line: first_line + i, text: each, ...blank });
        }
      }
    }
    const found = lines.get(line) ?? { file, line, text: code, ...blank };
    lines.set(line, found);
    return found;
  }

  for (const kernel of variant.kernels) {
    for (const line of new Set(kernel.origins.map(lineAt))) line.kernels += 1;
  }
  for (const { origin, eager_s, compiled_s } of variant.by_line) {
    const time = (lineAt(origin).time ??= { eager_s: 0, compiled_s: 0 });
    time.eager_s += eager_s;
    time.compiled_s += compiled_s;
  }

  const isCell = (name: string) => Number(name.startsWith('In ['));
  return [...files]
    .sort(([a], [b]) => isCell(b) - isCell(a))
    .flatMap(([file, lines]) => [{ file, line: null }, ...inOrder([...lines.values()])]);
}

/** Sort a file's lines, mark the gaps, and drop the indent that each run of them shares. */
function inOrder(lines: SourceLine[]): SourceLine[] {
  const blocks: SourceLine[][] = [];
  for (const line of lines.sort((a, b) => a.line - b.line)) {
    const block = blocks.at(-1);
    if (block?.at(-1)?.line === line.line - 1) block.push(line);
    else blocks.push([{ ...line, afterGap: block !== undefined }]);
  }
  return blocks.flatMap((block) => {
    const indents = block.map(({ text }) => text.search(/\S/)).filter((indent) => indent >= 0);
    const shared = indents.reduce((least, indent) => Math.min(least, indent), Infinity);
    return block.map((line) => ({ ...line, text: line.text.slice(shared) }));
  });
}
