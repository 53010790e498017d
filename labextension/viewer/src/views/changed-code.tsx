import { useMemo } from 'preact/hooks';

import { CodeView } from '../code/code-view';
import type { KernelChange } from '../generated/model';
import { differsInShapesAlone } from '../report/diff';
import { kernelDocument } from '../report/documents';
import type { NamedRun } from '../report/runs';

interface Props {
  change: KernelChange;
  earlier: NamedRun;
  later: NamedRun;
}

/** A kernel's code, with what changed since its counterpart in another run. */
export function ChangedCode({ change, earlier, later }: Props) {
  const [before, after] = useMemo(
    () => [
      change.before && kernelDocument(earlier.report, change.before),
      change.after && kernelDocument(later.report, change.after),
    ],
    [change, earlier.report, later.report],
  );
  const names = [...new Set([change.before?.name, change.after?.name].filter(Boolean))];
  const isShapes = differsInShapesAlone(change, earlier.report, later.report);
  return (
    <>
      {isShapes && (
        <p class="kernel-facts">
          Only the shapes differ: {change.before?.shapes} → {change.after?.shapes}
        </p>
      )}
      <CodeView
        document={after ?? before}
        before={change.change === 'changed' && after ? before : null}
        comparison={`${earlier.label} ↔ ${later.label} · ${names.at(-1) ?? ''}`}
      >
        <code class="muted clipped">{names.join(' → ')}</code>
      </CodeView>
    </>
  );
}
