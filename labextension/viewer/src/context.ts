import { createContext } from 'preact';
import { useContext } from 'preact/hooks';

import type { Report } from './generated/model';
import type { Host } from './host';

export const HostContext = createContext<Host>({});

/** The report that is being drawn, whose places a sentence may name. */
export const ReportContext = createContext<Report | null>(null);

export function useHost(): Host {
  return useContext(HostContext);
}
