/** Which reports a notebook's kernel should still hold. VS Code does not tell of a restart. */
import type { NotebookDocument, NotebookDocumentCellChange } from 'vscode';

import { identityOf, runsOfCell } from './runs';

interface Session {
  /** The execution count of the cell that ran last. */
  count: number;
  reports: Set<string>;
}

export class LiveReports {
  private readonly sessions = new Map<NotebookDocument, Session>();

  get ids(): string[] {
    return [...this.sessions.values()].flatMap(({ reports }) => [...reports]);
  }

  /** Note the cells that ran, and return whether that changed `ids`. */
  note(notebook: NotebookDocument, changes: readonly NotebookDocumentCellChange[]): boolean {
    // The Interactive Window's cells cannot be edited, so a kernel cannot be opened in one.
    if (notebook.notebookType !== 'jupyter-notebook') return false;
    const before = this.ids.join();
    const session = this.sessions.get(notebook) ?? { count: 0, reports: new Set() };
    this.sessions.set(notebook, session);
    for (const { cell, outputs, executionSummary } of changes) {
      const count = executionSummary?.executionOrder;
      // Counts start again with each kernel.
      if (count !== undefined && count < session.count) session.reports.clear();
      session.count = count ?? session.count;
      for (const { id } of outputs ? runsOfCell(cell).map(identityOf) : []) {
        if (typeof id === 'string') session.reports.add(id);
      }
    }
    return this.ids.join() !== before;
  }

  forget(notebook: NotebookDocument): void {
    this.sessions.delete(notebook);
  }
}
