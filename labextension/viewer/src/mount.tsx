import { render, type ComponentChild } from 'preact';

import { HostContext } from './context';
import type { Host, Place } from './host';
import { readReport } from './report/read';
import { withoutOldCopies, type Run } from './report/runs';
import { styleSheet } from './styles/sheet';
import { Boundary, Notice } from './widgets/parts';
import { ReportView as Report } from './views/report';
import { Runs } from './views/runs';

export interface ReportOptions {
  host?: Host;
  /** `inline` (the default) is as tall as its content; `fill` takes the element's height, and so
   * does `page`, which also names the model. */
  layout?: 'inline' | 'fill' | 'page';
}

export interface ReportView {
  /** Show other data in the same element. */
  update(data: unknown): void;
  dispose(): void;
}

export interface RunsOptions {
  host?: Host;
  /** Go to a run's cell. */
  revealRun?: (run: Run) => void;
}

export interface RunsView {
  /** List these runs, in notebook order, a cell's replaced ones first. A new run is chosen. */
  setRuns(runs: readonly Run[]): void;
  /** Choose the run with this key, and a place in it. An unknown key changes nothing. */
  select(key: string, place?: Place): void;
  /** The key of the run that is shown. */
  chosen(): string | undefined;
  /** Where the reader is in that run. */
  place(): Place;
  dispose(): void;
}

/** Show one report. `data` is untrusted: an object, or JSON text. What is wrong with it is shown. */
export function mountReport(
  element: HTMLElement,
  data: unknown,
  { host = {}, layout = 'inline' }: ReportOptions = {},
): ReportView {
  const draw = attach(element, layout === 'inline' ? 'inline' : 'fill', host);
  function update(next: unknown) {
    const { report, error } = readReport(next);
    draw(
      report ? (
        <Boundary key={report}>
          <Report report={report} isPage={layout === 'page'} />
        </Boundary>
      ) : (
        <Notice tone="bad">{error}</Notice>
      ),
    );
  }
  update(data);
  return { update, dispose: () => draw(null) };
}

/** Show a notebook's runs, and one of them in full. It takes the element's height. */
export function mountRuns(
  element: HTMLElement,
  { host = {}, revealRun }: RunsOptions = {},
): RunsView {
  const draw = attach(element, 'fill', host);
  let runs: readonly Run[] = [];
  let chosen: Run | undefined;
  let current: Place = {};
  let visit = 0;

  function show(run: Run | undefined, place?: Place) {
    if (place || run?.key !== chosen?.key || run?.data !== chosen?.data) {
      // The reader stays on the same tab from one run to the next.
      current = place ?? { tab: current.tab };
      visit += 1;
    }
    chosen = run;
    draw(
      <Runs
        {...{ runs, chosen, visit }}
        start={current}
        onChoose={(next) => show(next)}
        onMove={(next) => (current = next)}
        onReveal={revealRun}
      />,
    );
  }

  show(undefined);
  return {
    setRuns(next) {
      const known = new Set(runs.map((run) => run.key));
      runs = withoutOldCopies(next);
      const added = runs.findLast((run) => !known.has(run.key) && !run.replacedBy);
      show(added ?? runs.find((run) => run.key === chosen?.key) ?? runs.at(-1));
    },
    select(key, place) {
      const run = runs.find((each) => each.key === key);
      if (run) show(run, place);
    },
    chosen: () => chosen?.key,
    place: () => current,
    dispose: () => draw(null),
  };
}

function attach(element: HTMLElement, layout: string, host: Host) {
  const root = element.shadowRoot ?? element.attachShadow({ mode: 'open' });
  const sheet = styleSheet();
  if (!root.adoptedStyleSheets.includes(sheet)) root.adoptedStyleSheets = [sheet];
  return (content: ComponentChild) =>
    render(
      content && (
        <HostContext.Provider value={host}>
          <div class={`viewer ${layout}`}>{content}</div>
        </HostContext.Provider>
      ),
      root,
    );
}
