/** The line that opens a kernel in a cell. It is run, so it takes only a plain name and a number. */
export function editCommand(kernel: string, run: number | null): string | undefined {
  const isPlain = /^[A-Za-z_]\w*(:\d+)?$/.test(kernel) && Number.isSafeInteger(run);
  return isPlain && run !== null && run >= 0 ? `%edit_kernel ${kernel} ${run}` : undefined;
}
