/** Searching, filtering and sorting a variant's kernels. */
import { LABELS } from '../generated/labels';
import type { Kernel, Origin, Report } from '../generated/model';
import { editCommand } from '../notebook/edit-command';

const LANGUAGE_LABELS: Record<Kernel['language'], string> = LABELS.language;

/** The part of the model whose kernels are listed. */
export type Focus = { file: string; line: number } | { module: string };
export type Order = 'code' | 'time' | 'launch' | 'calls' | 'name';

export interface Filter {
  query: string;
  phase: Kernel['phase'] | null;
  kind: 'generated' | 'library' | null;
  focus: Focus | null;
}

export function isGenerated(kernel: Kernel): boolean {
  return kernel.language !== 'extern';
}

/** `Triton`, or `Your Triton` for a kernel that the user wrote. */
export function languageLabel({ language, is_users }: Kernel): string {
  return is_users ? `Your ${LANGUAGE_LABELS[language]}` : LANGUAGE_LABELS[language];
}

/**
 * What `%edit_kernel` calls a kernel, if it can open it: other code of the same name is `name:2`.
 * It needs the arguments that a benchmarked step gave the kernel.
 */
export function editableName(report: Report, kernel: Kernel): string | undefined {
  const { name, language, is_users, code_hash } = kernel;
  const isCompilers = (language === 'triton' || language === 'cpp') && !is_users;
  if (!isCompilers || !report.step || report.baseline === 'original') return undefined;
  const namesakes = report.variants.flatMap(({ kernels }) =>
    kernels.filter((k) => k.name === name),
  );
  const place = [...new Set(namesakes.map((each) => each.code_hash))].indexOf(code_hash);
  const word = place > 0 ? `${name}:${place + 1}` : name;
  return editCommand(word, report.number) && word;
}

const ORDERS: Record<Order, (a: Kernel, b: Kernel) => number> = {
  code: (a, b) => Number(isGenerated(b)) - Number(isGenerated(a)) || ORDERS.time(a, b),
  time: (a, b) => (b.time_s ?? 0) - (a.time_s ?? 0),
  launch: () => 0,
  calls: (a, b) => (b.calls ?? 0) - (a.calls ?? 0),
  name: (a, b) => NAMES.compare(a.name, b.name),
};
const NAMES = new Intl.Collator('en', { numeric: true });

export function listKernels(kernels: readonly Kernel[], filter: Filter, order: Order): Kernel[] {
  const { phase, kind, focus } = filter;
  const words = filter.query.toLowerCase().split(/\s+/).filter(Boolean);
  return kernels
    .filter(
      (kernel) =>
        (!phase || kernel.phase === phase) &&
        (!kind || isGenerated(kernel) === (kind === 'generated')) &&
        (!focus || kernel.origins.some((origin) => isWithin(origin, focus))) &&
        (words.length === 0 || hasWords(kernel, words)),
    )
    .sort(ORDERS[order]);
}

function hasWords(kernel: Kernel, words: string[]): boolean {
  const { name, ops, category, shapes, device_kernels, origins } = kernel;
  const places = origins.map(({ module, code }) => `${module ?? ''} ${code}`);
  const text = [name, ops, category, shapes, device_kernels, places].flat().join(' ').toLowerCase();
  return words.every((word) => text.includes(word));
}

function isWithin(origin: Origin, focus: Focus): boolean {
  if ('file' in focus) return origin.file === focus.file && origin.line === focus.line;
  const own = origin.module?.split('.') ?? [];
  const parent = focus.module.split('.');
  return (
    parent.length <= own.length &&
    parent.every((part, i) => part === own[i] || part === '*' || own[i] === '*')
  );
}
