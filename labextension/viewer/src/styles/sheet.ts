import base from './base.css';
import charts from './charts.css';
import code from './code.css';
import report from './report.css';
import theme from './theme.css';
import timeline from './timeline.css';
import workbench from './workbench.css';

let sheet: CSSStyleSheet | undefined;

/** The viewer's styles, parsed once for all the views on a page. */
export function styleSheet(): CSSStyleSheet {
  if (!sheet) {
    sheet = new CSSStyleSheet();
    sheet.replaceSync([theme, base, report, charts, timeline, workbench, code].join('\n'));
  }
  return sheet;
}
