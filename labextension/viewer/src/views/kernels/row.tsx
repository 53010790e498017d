import { count, dotted, percent, seconds } from '../../format';
import type { Kernel } from '../../generated/model';
import { isGenerated, languageLabel } from '../../report/kernels';
import { extent } from '../../scale';

const PREFIX = /^(?:(?:triton_[a-z]+|cpp|mps)_fused_|extern_kernels\.|torch\.ops\.|aten\.)/;

/** Inductor's prefix is dimmed, and its number stays in view when the name is cut short. */
export function KernelName({ name }: { name: string }) {
  const prefix = PREFIX.exec(name)?.[0];
  const number = /_\d{1,6}$/.exec(name)?.[0] ?? '';
  return (
    <code class="kernel-name" title={name}>
      {prefix && <span class="prefix">{prefix}</span>}
      <span class="stem">{name.slice(prefix?.length, name.length - number.length)}</span>
      <span>{number}</span>
    </code>
  );
}

/** Library calls share their names, so the end of their module's path tells them apart. */
function caller({ origins }: Kernel): string | undefined {
  const [module, ...others] = new Set(origins.map((origin) => origin.module));
  return others.length === 0 ? module?.split('.').slice(-2).join('.') : undefined;
}

export function KernelRow({ kernel, slowest }: { kernel: Kernel; slowest: number }) {
  const { name, phase, calls, time_s, share, shapes } = kernel;
  return (
    <div class="two-lines">
      <KernelName name={name} />
      <span class="figure">{time_s !== null && seconds(time_s)}</span>
      <span class="muted">
        <span class={isGenerated(kernel) ? 'generated' : undefined}>{languageLabel(kernel)}</span>
        {dotted(
          ' ',
          phase === 'backward' && phase,
          calls !== null && calls !== 1 && count(calls, 'call'),
          !isGenerated(kernel) && caller(kernel),
          shapes,
        ).trimEnd()}
      </span>
      <span class="figure muted">{share !== null && percent(share)}</span>
      {time_s !== null && (
        <span
          class={`bar under ${isGenerated(kernel) ? 'compiled' : 'eager'}`}
          style={{ width: extent(time_s, slowest) }}
        />
      )}
    </div>
  );
}
