/* Each baseline is compiled twice, at -O2 and at -O3 -march=native, and the faster one counts.
 * Its file defines VARIANT(name), which becomes name_o2 or name_native. */
#ifndef RESCIND_VARIANT_H
#define RESCIND_VARIANT_H

#ifdef BASELINE_NATIVE
#define VARIANT(name) name##_native
#else
#define VARIANT(name) name##_o2
#endif

#endif
