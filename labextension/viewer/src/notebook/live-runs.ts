import type { Host } from '../host';

/** The ids of the reports that a running kernel still holds, and so can open a kernel of. */
export class LiveRuns {
  private ids = new Set<string>();
  private readonly listeners = new Set<() => void>();

  set(ids: Iterable<string>): void {
    this.ids = new Set(ids);
    for (const listener of this.listeners) listener();
  }

  readonly canEditKernel: NonNullable<Host['canEditKernel']> = ({ id }, onAnswer) => {
    const listener = () => onAnswer(this.ids.has(id));
    listener();
    this.listeners.add(listener);
    return () => this.listeners.delete(listener);
  };
}
