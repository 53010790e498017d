import type { ComponentChildren } from 'preact';

import { useFirst } from './parts';

export interface Column<T> {
  title: string;
  cell: (row: T) => ComponentChildren;
  /** `figure` aligns right; `bars` and `extra` are dropped where the view is narrow. */
  kind?: 'figure' | 'figure extra' | 'bars' | 'extra';
}

interface Props<T> {
  label: string;
  /** The first one names the row, and takes the spare width. */
  columns: readonly Column<T>[];
  rows: readonly T[];
  /** How many rows show at first. */
  few?: number;
}

export function Table<T>({ label, columns, rows, few = 15 }: Props<T>) {
  const [shown, more] = useFirst(rows, few);
  return (
    <>
      <table aria-label={label}>
        <thead>
          <tr>
            {columns.map(({ title, kind }) => (
              <th key={title} scope="col" class={kind}>
                {kind === 'bars' ? <span class="unseen">{title}</span> : title}
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {shown.map((row, i) => (
            <tr key={i}>
              {columns.map(({ title, kind, cell }) => (
                <td key={title} class={kind}>
                  {cell(row)}
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
      {more}
    </>
  );
}
