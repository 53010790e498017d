import type { ILabShell } from '@jupyterlab/application';
import type { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';

/** The notebook that the panel follows. After a reload, the tracker's own choice can be hidden. */
export class VisibleNotebook {
  private last: NotebookPanel | null = null;

  constructor(
    private readonly notebooks: INotebookTracker,
    private readonly shell: ILabShell | null,
  ) {}

  /** With no notebook in sight, it is the one that was last. */
  get current(): NotebookPanel | null {
    const { notebooks } = this;
    const likeliest = [notebooks.currentWidget, this.last, ...notebooks.filter(() => true)];
    const kept = this.last?.isDisposed ? null : this.last;
    this.last = likeliest.find((each) => each?.isVisible) ?? kept;
    return this.last ?? notebooks.currentWidget;
  }

  /** Call back, until the listener is disposed, when `current` may have changed. */
  onChange(listener: { update(): void }): void {
    this.notebooks.currentChanged.connect(listener.update, listener);
    this.shell?.layoutModified.connect(listener.update, listener);
  }
}
