/** Strokes on a 16 by 16 grid. */
const PATHS = {
  find: 'M7 2.5a4.5 4.5 0 1 0 0 9 4.5 4.5 0 0 0 0-9zM10.4 10.4 14 14',
  wrap: 'M2 3.5h12M2 8h9.5a2.25 2.25 0 0 1 0 4.5H8M9.5 10.8 7.8 12.5l1.7 1.7M2 12.5h3',
  copy: 'M5.5 5.5h8v8h-8zM10.5 3V2.5h-8v8H3',
  download: 'M8 2v8M4.8 7 8 10.2 11.2 7M2.5 13.5h11',
  open: 'M6.5 3.5h-4v10h10v-4M9 2.5h4.5V7M13.2 2.8 7.5 8.5',
  panel: 'M1.5 2.5h13v11h-13zM10 2.5v11',
  cell: 'M1.5 8h8M6.8 5 9.8 8l-3 3M8 2.5h6.5v11H8',
  edit: 'M2.5 13.5l.8-3.3 7.9-7.9 2.5 2.5-7.9 7.9zM9.5 4l2.5 2.5',
  plus: 'M3.5 8h9M8 3.5v9',
  minus: 'M3.5 8h9',
  close: 'M4 4l8 8M12 4l-8 8',
  good: 'M3 8.5 6.5 12 13 4.5',
  bad: 'M4 4l8 8M12 4l-8 8',
  warning: 'M8 3v6.5M8 12.5v.2',
  neutral: 'M3.5 8h9',
  idea: 'M6 14h4M6 11.5c0-2-2.2-2.5-2.2-5.3a4.2 4.2 0 0 1 8.4 0C12.2 9 10 9.5 10 11.5z',
  kernels:
    'M4 4h8v8H4zM6.5 1.5V4M9.5 1.5V4M6.5 12v2.5M9.5 12v2.5M1.5 6.5H4M1.5 9.5H4M12 6.5h2.5M12 9.5h2.5',
};

export type IconName = keyof typeof PATHS;

export function Icon({ name }: { name: IconName }) {
  return (
    <svg class="icon" viewBox="0 0 16 16" aria-hidden="true">
      <path d={PATHS[name]} />
    </svg>
  );
}
