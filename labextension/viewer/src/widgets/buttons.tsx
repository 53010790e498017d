import { useEffect, useState } from 'preact/hooks';

import * as browser from '../browser';
import { useHost } from '../context';
import type { CodeDocument } from '../host';
import { Icon, type IconName } from './icon';

interface Props {
  icon: IconName;
  label: string;
  onClick: () => void;
  pressed?: boolean;
  /** Show the label beside the icon, where there is room. */
  labelled?: boolean;
  /** A double click counts as one. */
  once?: boolean;
}

export function IconButton({ icon, label, onClick, pressed, labelled, once }: Props) {
  return (
    <button
      type="button"
      class={labelled ? 'icon-button labelled' : 'icon-button'}
      title={label}
      aria-label={label}
      aria-pressed={pressed}
      onClick={({ detail }) => (once && detail > 1 ? undefined : onClick())}
    >
      <Icon name={icon} />
      {labelled && <span>{label}</span>}
    </button>
  );
}

export function CopyButton({ label, text }: { label: string; text: string }) {
  const host = useHost();
  const [outcome, setOutcome] = useState<'good' | 'bad' | null>(null);
  useEffect(() => {
    if (!outcome) return;
    const timer = setTimeout(() => setOutcome(null), 1500);
    return () => clearTimeout(timer);
  }, [outcome]);

  async function copy() {
    try {
      if (host.copy) host.copy(text);
      else await browser.copy(text);
      setOutcome('good');
    } catch {
      setOutcome('bad');
    }
  }

  return (
    <>
      <IconButton icon={outcome ?? 'copy'} label={label} onClick={() => void copy()} />
      <span class="unseen" aria-live="polite">
        {outcome && (outcome === 'good' ? 'Copied' : 'The browser refused to copy')}
      </span>
    </>
  );
}

export function DownloadButton({
  document,
  ...button
}: Pick<Props, 'label' | 'labelled'> & { document: () => CodeDocument }) {
  const { download = browser.download } = useHost();
  return <IconButton icon="download" {...button} onClick={() => download(document())} />;
}
