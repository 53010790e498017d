import type { Host, Place, Run, RunsView } from '@compile-magic/viewer';
import type { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';
import { Widget } from '@lumino/widgets';

import { runsOf, type CellRun } from './notebook';
import { loadViewer, peek } from './viewer';
import type { VisibleNotebook } from './visible-notebook';

interface Options {
  notebooks: INotebookTracker;
  visible: VisibleNotebook;
  host: Host;
  goToCell: (id: string) => void;
}

/**
 * The visible notebook's runs, with its name as the caption of the title.
 * It does no work, and loads no viewer, until it is first shown.
 */
export class RunsWidget extends Widget {
  private view: RunsView | undefined;
  private notebook: NotebookPanel | null = null;
  private runs: CellRun[] = [];
  /** A report opened from elsewhere than the current notebook, such as a console. */
  private guests: CellRun[] = [];
  private guestCount = 0;

  constructor(private readonly options: Options) {
    super();
    this.addClass('compile-magic-view');
    this.addClass('compile-magic-runs');
    options.visible.onChange(this);
    options.notebooks.activeCellChanged.connect(this.followActiveCell, this);
  }

  /** The report that is shown, and the place in it. */
  get shown(): { data: unknown; place: Place } | undefined {
    const run = this.runs.find(({ key }) => key === this.view?.chosen());
    return run && this.view && { data: run.data, place: this.view.place() };
  }

  /** Show a report, at a place in it. */
  async open(data: unknown, place: Place): Promise<void> {
    const view = await this.refresh();
    const copies = this.runs.filter((run) => peek(run.data, 'id') === peek(data, 'id'));
    let run = copies.find((each) => each.cellId === this.activeCellId) ?? copies.at(-1);
    if (!run) {
      run = { key: `guest-${++this.guestCount}`, data, cell: 'elsewhere', cellId: null };
      this.guests = [run];
      await this.refresh();
    }
    view.select(run.key, place);
  }

  /** Move the keyboard into the view. */
  async focus(): Promise<void> {
    await this.refresh();
    this.node.shadowRoot?.querySelector<HTMLElement>('[role=listbox], button')?.focus();
  }

  override dispose(): void {
    this.view?.dispose();
    super.dispose();
  }

  protected override onAfterAttach(): void {
    this.update();
  }

  protected override onAfterShow(): void {
    this.update();
  }

  // Lumino merges the update requests of one frame, so a burst of edits costs one scan.
  protected override onUpdateRequest(): void {
    if (this.isVisible) void this.refresh();
  }

  private get activeCellId(): string | undefined {
    return this.notebook?.content.activeCell?.model.id;
  }

  private async refresh(): Promise<RunsView> {
    const { visible, host, goToCell } = this.options;
    const { mountRuns } = await loadViewer();
    const revealRun = ({ key }: Run) => {
      const id = this.runs.find((run) => run.key === key)?.cellId;
      if (id) goToCell(id);
    };
    this.view ??= mountRuns(this.node, { host, revealRun });

    const hasSwitched = visible.current !== this.notebook;
    if (hasSwitched) {
      this.notebook?.model?.contentChanged.disconnect(this.update, this);
      this.notebook?.title.changed.disconnect(this.update, this);
      this.notebook = visible.current;
      this.notebook?.title.changed.connect(this.update, this);
      this.notebook?.model?.contentChanged.connect(this.update, this);
      this.guests = [];
    }
    this.title.caption = this.notebook?.title.label ?? '';
    const runs = [...runsOf(this.notebook), ...this.guests];
    const signature = (list: Run[]) =>
      list.map(({ key, cell, replacedBy }) => [key, cell, replacedBy]).join();
    if (signature(runs) !== signature(this.runs)) this.view.setRuns(runs);
    this.runs = runs;
    if (hasSwitched) this.followActiveCell();
    return this.view;
  }

  private followActiveCell(): void {
    const own = this.runs.filter((run) => run.cellId === this.activeCellId);
    const last = own.at(-1);
    if (last && !own.some((run) => run.key === this.view?.chosen())) this.view?.select(last.key);
  }
}
