/** Figures as people read them. The formats are those of `compile_magic/report/units.py`. */

/** A figure and its unit stay on one line. */
const SPACE = '\u00a0';
const WHOLE = new Intl.NumberFormat('en-US', { maximumFractionDigits: 0 });
const TIMES = [
  ['s', 1],
  ['ms', 1e-3],
  ['µs', 1e-6],
] as const;
const SIZES = [
  ['TB', 1e12],
  ['GB', 1e9],
  ['MB', 1e6],
  ['kB', 1e3],
] as const;

export function whole(value: number): string {
  return WHOLE.format(value);
}

export function threeDigits(value: number): string {
  return value >= 99.95 ? whole(value) : value.toFixed(value >= 9.995 ? 1 : 2);
}

function scaled(value: number, units: typeof TIMES | typeof SIZES): string | undefined {
  const found = units.find(([, scale]) => value >= scale * 0.9995);
  return found && `${threeDigits(value / found[1])}${SPACE}${found[0]}`;
}

export function seconds(value: number): string {
  return scaled(value, TIMES) ?? `${(value * 1e9).toFixed(0)}${SPACE}ns`;
}

export function size(bytes: number): string {
  return scaled(bytes, SIZES) ?? `${bytes.toFixed(0)}${SPACE}B`;
}

export function count(number: number, noun: string, plural = `${noun}s`): string {
  return `${whole(number)}${SPACE}${number === 1 ? noun : plural}`;
}

export function place(file: string, line: number | null): string {
  return line === null ? file : `${file}, line${SPACE}${line}`;
}

export function ratio(value: number): string {
  return `${value.toFixed(2)}×`;
}

export function percent(share: number): string {
  return share > 0 && share < 0.005 ? '<1%' : `${(share * 100).toFixed(0)}%`;
}

/** A relative error, such as `0.12%`. */
export function errorShare(error: number): string {
  return error < 1e-5 ? scientific(error) : `${Number((error * 100).toPrecision(2))}%`;
}

export function capitalized(text: string): string {
  return text.replace(/^./, (first) => first.toUpperCase());
}

export function scientific(value: number): string {
  return value === 0 ? '0' : value.toExponential(1);
}

/** Format a figure, or give a dash for one that was not measured. */
export function orDash(
  value: number | null | undefined,
  format: (value: number) => string,
): string {
  return value == null ? '–' : format(value);
}

const SEPARATOR = ' · ';

/** Join the parts that are present, as a report's summaries do. */
export function dotted(...parts: (string | false | null | undefined)[]): string {
  return parts.filter(Boolean).join(SEPARATOR);
}

/** A summary's answer, then its details. For layout alone: what it means is in the fields. */
export function partsOf(summary: string): string[] {
  return summary.split(SEPARATOR);
}
