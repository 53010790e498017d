import type { Kernel, KernelChange, Report } from '../generated/model';

/**
 * Pair two runs' kernels by what they compute, as `compile_magic/report/diff.py` does: within a
 * phase, first those of equal fingerprint and code, then those of equal fingerprint, in order.
 */
export function compareKernels(
  before: readonly Kernel[],
  after: readonly Kernel[],
): KernelChange[] {
  const unpaired = new Set(before);
  const changes = after.map((kernel): KernelChange => ({
    change: 'added',
    before: null,
    after: kernel,
  }));

  function pair(change: 'same' | 'changed', keyOf: (kernel: Kernel) => string) {
    const waiting = new Map<string, Kernel[]>();
    for (const kernel of [...unpaired].reverse()) {
      const key = keyOf(kernel);
      const stack = waiting.get(key) ?? [];
      stack.push(kernel);
      waiting.set(key, stack);
    }
    for (const entry of changes) {
      const match = !entry.before && entry.after && waiting.get(keyOf(entry.after))?.pop();
      if (match) {
        Object.assign(entry, { change, before: match });
        unpaired.delete(match);
      }
    }
  }

  pair('same', (kernel) => JSON.stringify([kernel.phase, kernel.fingerprint, kernel.code_hash]));
  pair('changed', (kernel) => JSON.stringify([kernel.phase, kernel.fingerprint]));
  for (const kernel of unpaired) changes.push({ change: 'gone', before: kernel, after: null });
  return changes;
}

/** A library call's line of code is the same whatever it is given, but for its buffers' names. */
export function differsInShapesAlone(
  { change, before, after }: KernelChange,
  earlier: Report,
  later: Report,
): boolean {
  if (change !== 'changed' || !before || !after || before.shapes === after.shapes) return false;
  const [old, now] = [
    earlier.sources[before.source_id ?? ''],
    later.sources[after.source_id ?? ''],
  ];
  return after.language === 'extern' || old === now;
}
