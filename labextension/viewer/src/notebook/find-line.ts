import type { SourceLocation } from '../host';

/** A report keeps only the start of a line that is longer than this. */
const LONG_LINE = 120;
const NEIGHBOURS = [-3, -2, -1, 1, 2, 3];

/**
 * Where a report's line stands now, from 0; undefined if it has changed since. Equal lines are told
 * apart by their neighbours, and then by distance.
 */
export function findLine(
  source: string,
  { line, code, excerpt }: Pick<SourceLocation, 'line' | 'code' | 'excerpt'>,
): number | undefined {
  const wanted = code?.trim().split('\n')[0]?.trim();
  if (!wanted) return undefined;
  const trimmed = (text: string) => text.split('\n').map((each) => each.trim());
  const holders = (lines: string[]) =>
    lines.flatMap((text, row) =>
      (wanted.length > LONG_LINE ? text.startsWith(wanted) : text === wanted) ? row : [],
    );
  const [now, then] = [trimmed(source), trimmed(excerpt?.text ?? '')];
  const own = line - (excerpt?.first_line ?? line);
  const twins = holders(then);
  const likeness = (row: number, old: number) =>
    NEIGHBOURS.filter((step) => then[old + step] && then[old + step] === now[row + step]).length;
  const distance = (row: number) => Math.abs(row + 1 - line);
  return holders(now)
    .filter((row) => twins.every((twin) => likeness(row, own) >= likeness(row, twin)))
    .sort((a, b) => likeness(b, own) - likeness(a, own) || distance(a) - distance(b))[0];
}
