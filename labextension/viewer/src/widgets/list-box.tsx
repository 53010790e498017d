import type { ComponentChildren } from 'preact';
import { useId, useLayoutEffect, useRef, useState } from 'preact/hooks';

interface Props<T> {
  label: string;
  items: readonly T[];
  rowHeight: number;
  selected: T | undefined;
  onSelect: (item: T) => void;
  children: (item: T) => ComponentChildren;
  canSelect?: (item: T) => boolean;
  /** The row to keep in view; the selected one unless given. */
  revealed?: T | undefined;
}

const SPARE_ROWS = 6;

/** A list that draws only the rows in view, so that 20,000 cost what 20 do. */
export function ListBox<T>(props: Props<T>) {
  const { label, items, rowHeight, selected, onSelect, children } = props;
  const { canSelect = () => true, revealed = selected } = props;
  const id = useId();
  const box = useRef<HTMLDivElement>(null);
  const [{ top, height }, setViewport] = useState({ top: 0, height: 0 });
  const active = selected === undefined ? -1 : items.indexOf(selected);
  const target = revealed === undefined ? -1 : items.indexOf(revealed);

  useLayoutEffect(() => {
    const element = box.current;
    if (!element) return;
    const measure = () => setViewport({ top: element.scrollTop, height: element.clientHeight });
    const reveal = () => {
      const above = target * rowHeight - element.scrollTop;
      const below = above + rowHeight - element.clientHeight;
      // A list that is not laid out yet would scroll past the row.
      if (target >= 0 && element.clientHeight >= rowHeight && (above < 0 || below > 0)) {
        const isNear = above >= -rowHeight && below <= rowHeight;
        element.scrollTop += isNear ? (above < 0 ? above : below) : (above + below) / 2;
      }
      measure();
    };
    // It also reports when it starts, and when a host shows the list again with its scroll lost.
    const observer = new ResizeObserver(reveal);
    observer.observe(element);
    element.addEventListener('scroll', measure);
    return () => {
      observer.disconnect();
      element.removeEventListener('scroll', measure);
    };
  }, [target, rowHeight, items]);

  function onKeyDown(event: KeyboardEvent) {
    const page = Math.max(1, Math.floor(height / rowHeight) - 1);
    const last = items.length - 1;
    const moves: Partial<Record<string, [start: number, step: number]>> = {
      ArrowDown: [active + 1, 1],
      ArrowUp: [active - 1, -1],
      PageDown: [Math.min(last, active + page), 1],
      PageUp: [Math.max(0, active - page), -1],
      Home: [0, 1],
      End: [last, -1],
    };
    const move = moves[event.key];
    if (!move) return;
    event.preventDefault();
    for (let i = move[0], item; (item = items[i]) !== undefined; i += move[1]) {
      if (canSelect(item)) {
        onSelect(item);
        return;
      }
    }
  }

  const first = Math.max(0, Math.floor(top / rowHeight) - SPARE_ROWS);
  const end = Math.ceil((top + (height || 400)) / rowHeight) + SPARE_ROWS;
  return (
    <div
      ref={box}
      class="list-box"
      role="listbox"
      tabIndex={0}
      aria-label={label}
      aria-activedescendant={active >= first && active < end ? `${id}-${active}` : undefined}
      onKeyDown={onKeyDown}
    >
      <div class="rows" style={{ height: `${items.length * rowHeight}px` }}>
        {items.slice(first, end).map((item, offset) => {
          const i = first + offset;
          return (
            <div
              key={i}
              id={`${id}-${i}`}
              role="option"
              aria-selected={i === active}
              aria-disabled={!canSelect(item) || undefined}
              aria-posinset={i + 1}
              aria-setsize={items.length}
              style={{ top: `${i * rowHeight}px`, height: `${rowHeight}px` }}
              onClick={() => canSelect(item) && onSelect(item)}
            >
              {children(item)}
            </div>
          );
        })}
      </div>
    </div>
  );
}
