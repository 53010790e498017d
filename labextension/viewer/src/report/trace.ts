/** Lanes in Chrome's trace-event format, which Perfetto opens. */
import type { Lane } from './timeline';

export function traceOf(lanes: readonly Lane[]): string {
  const traceEvents = lanes.flatMap(({ label, launches }, index) => {
    const pid = index + 1;
    // Perfetto drops an event that partly overlaps another on its thread.
    const threadEnds: number[] = [];
    const events = launches.map(({ name, start_us, end_us }) => {
      const [start_ns, end_ns] = [Math.round(start_us * 1000), Math.round(end_us * 1000)];
      const free = threadEnds.findIndex((end) => end <= start_ns);
      const thread = free < 0 ? threadEnds.length : free;
      threadEnds[thread] = end_ns;
      const times = { ts: start_ns / 1000, dur: (end_ns - start_ns) / 1000 };
      return { ph: 'X', cat: 'kernel', name, pid, tid: threadId(pid, thread), ...times };
    });
    return [
      { ph: 'M', name: 'process_name', pid, args: { name: label } },
      { ph: 'M', name: 'process_sort_index', pid, args: { sort_index: index } },
      ...threadEnds.map((_, thread) => ({
        ph: 'M',
        name: 'thread_name',
        pid,
        tid: threadId(pid, thread),
        args: { name: 'kernels' },
      })),
      ...events,
    ];
  });
  return JSON.stringify({ traceEvents });
}

/** A thread's id is unique across processes, as in an operating system. */
function threadId(pid: number, thread: number): number {
  return pid * 100_000 + thread;
}
