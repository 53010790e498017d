const MOST_PER_CELL = 5;

/** The runs that a cell's rerun has replaced. They last as long as the cell does. */
export class EarlierRuns<Cell extends object, Run extends { key: string }> {
  private readonly seen = new WeakMap<Cell, Run[]>();

  /**
   * Note the runs that a cell holds now, and return those that it held before, oldest first.
   * A cell whose outputs are cleared lists none, unless that is because it is running.
   */
  update(cell: Cell, current: readonly Run[], isRunning = false): Run[] {
    if (current.length === 0) return isRunning ? (this.seen.get(cell) ?? []) : [];
    const keys = new Set(current.map((run) => run.key));
    const earlier = (this.seen.get(cell) ?? [])
      .filter((run) => !keys.has(run.key))
      .slice(-MOST_PER_CELL);
    this.seen.set(cell, [...earlier, ...current]);
    return earlier;
  }
}
