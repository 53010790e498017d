import { useState } from 'preact/hooks';

import { ReportContext, useHost } from '../context';
import { whole } from '../format';
import type { Report, Variant } from '../generated/model';
import type { Place, Tab } from '../host';
import { baselinesFor } from '../report/baselines';
import { reportDocument } from '../report/documents';
import type { Focus } from '../report/kernels';
import { titleOf, type NamedRun } from '../report/runs';
import { DownloadButton, IconButton } from '../widgets/buttons';
import { Tabs, type Choice } from '../widgets/choices';
import { Boundary } from '../widgets/parts';
import { Compiler, hasCompilerDetails } from './compiler';
import { DiffView } from './diff';
import { Headline, PageTitle } from './headline';
import { Kernels } from './kernels/kernels';
import { Summary } from './summary/summary';
import { hasProfile, Time } from './time';

interface Props {
  report: Report;
  /** What the list of runs calls it. */
  title?: string | undefined;
  isPage?: boolean;
  /** A panel leads with code, since the summary stands under the cell. */
  isPanel?: boolean;
  /** Where the view opens. */
  start?: Place;
  /** The runs that this one can be compared with. */
  others?: readonly NamedRun[];
  onMove?: (place: Place) => void;
  onReveal?: (() => void) | undefined;
}

/** One report: its answer, and the tabs that explain it. */
export function ReportView(props: Props) {
  const { report, title = titleOf(report), isPage, isPanel = false } = props;
  const { start = {}, others = [], onMove, onReveal } = props;
  const { openInPanel } = useHost();
  const [place, setPlace] = useState(start);
  const [focus, setFocus] = useState<Focus | null>(null);
  const variant = report.variants[place.variant ?? 0] ?? report.variants[0];
  const baselines = variant ? baselinesFor(report, variant, others) : [];
  const tabs = tabsFor(report, variant, baselines.length > 0);
  const wanted = [place.tab, ...firstTabs(report, isPanel)];
  const tab = wanted.find((each): each is Tab => tabs.some((t) => t.value === each)) ?? 'summary';

  function move(next: Place) {
    setPlace(next);
    onMove?.(next);
  }
  function showTab(next: Tab) {
    move({ ...place, tab: next });
  }
  function showVariant(next: Variant) {
    move({ tab, variant: report.variants.indexOf(next) });
    setFocus(null);
  }
  function showKernels(of: Focus) {
    setFocus(of);
    showTab('kernels');
  }
  function showKernel(kernel: number) {
    setFocus(null);
    move({ ...place, tab: 'kernels', kernel });
  }

  return (
    <ReportContext.Provider value={report}>
      <article class={`report on-${tab}`} aria-label="compile-magic report">
        {isPage && <PageTitle report={report} />}
        <Headline report={report} variant={variant} onVariant={showVariant}>
          {onReveal && <IconButton icon="cell" label="Go to cell" labelled onClick={onReveal} />}
          {openInPanel && (
            <IconButton
              icon="panel"
              label="Open in panel"
              labelled
              onClick={() =>
                openInPanel(report, { ...place, tab: tab === 'summary' ? undefined : tab })
              }
            />
          )}
          <DownloadButton label="Download the report" document={() => reportDocument(report)} />
        </Headline>
        <Tabs label="Parts of the report" choices={tabs} value={tab} onChange={showTab}>
          {tab === 'summary' ? (
            <Boundary>
              <Summary
                report={report}
                variant={variant}
                onVariant={showVariant}
                onKernel={showKernel}
              />
            </Boundary>
          ) : (
            <Boundary key={place.variant}>
              {tab === 'kernels' && variant && (
                <Kernels
                  report={report}
                  variant={variant}
                  chosen={variant.kernels[place.kernel ?? -1]}
                  onChoose={(kernel) => move({ ...place, kernel: variant.kernels.indexOf(kernel) })}
                  focus={focus}
                  onFocus={setFocus}
                />
              )}
              {tab === 'time' && variant && (
                <Time
                  report={report}
                  variant={variant}
                  onFocus={showKernels}
                  onKernel={showKernel}
                />
              )}
              {tab === 'compiler' && variant && <Compiler report={report} variant={variant} />}
              {tab === 'diff' && (
                <DiffView run={{ report, label: title }} variant={variant} baselines={baselines} />
              )}
            </Boundary>
          )}
        </Tabs>
      </article>
    </ReportContext.Provider>
  );
}

/** The tabs that a view would open on, if it has them. An edit's summary holds its diff. */
function firstTabs({ baseline, diff, kind }: Report, isPanel: boolean): Tab[] {
  if (baseline === 'original') return [];
  return diff ? ['diff'] : isPanel || kind === 'kernels' ? ['kernels'] : [];
}

function tabsFor(report: Report, variant: Variant | undefined, canCompare: boolean): Choice<Tab>[] {
  const tabs: Choice<Tab>[] = [{ value: 'summary', label: 'Summary' }];
  if (variant?.kernels.length) {
    tabs.push({ value: 'kernels', label: 'Kernels', badge: whole(variant.kernels.length) });
  }
  if (variant && hasProfile(variant) && report.baseline !== 'original')
    tabs.push({ value: 'time', label: 'Time' });
  if (variant && hasCompilerDetails(variant)) {
    const stops = variant.graph_breaks.length + variant.recompiles.length;
    tabs.push({ value: 'compiler', label: 'Compiler', badge: stops ? whole(stops) : '' });
  }
  if (report.diff || canCompare) tabs.push({ value: 'diff', label: 'Diff' });
  return tabs;
}
