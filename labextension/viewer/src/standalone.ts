/** The global `compileMagic`, for the pages that `compile_magic/render/` writes. */
import { mountReport } from './mount';

/** The offline page. */
export function showPage(): void {
  const element = document.getElementById('viewer');
  const data = document.getElementById('report')?.textContent;
  if (element) mountReport(element, data, { layout: 'page' });
}

/** An output in a frame of Colab's, which marks its dark theme on the root element. */
export function showInColab(element: HTMLElement, data: string): void {
  const root = document.documentElement;
  const followTheme = () => {
    element.style.colorScheme = root.getAttribute('theme') === 'dark' ? 'dark' : 'light';
  };
  new MutationObserver(followTheme).observe(root, { attributeFilter: ['theme'] });
  followTheme();
  mountReport(element, data);
}
