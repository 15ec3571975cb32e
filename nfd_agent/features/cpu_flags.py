"""Translates Linux's names for CPU capabilities into NFD's.

NFD asks the CPU itself. We read /proc/cpuinfo, which shows only what the kernel knows of and has left on.
"""

from __future__ import annotations

from collections.abc import Set

_X86_SAME = """
    adx amx_bf16 amx_fp16 amx_int8 amx_tile avx avx2 avx512_bf16 avx512_bitalg avx512_fp16 avx512_vbmi2 avx512_vnni
    avx512_vp2intersect avx512_vpopcntdq avx512bw avx512cd avx512dq avx512er avx512f avx512ifma avx512pf avx512vbmi
    avx512vl avx_ifma avx_vnni bmi1 bmi2 cldemote clzero cmov cppc cx16 enqcmd erms f16c fma4 fred fsrm fxsr fxsr_opt
    gfni hle hypervisor ibpb ibrs ibs lam mmx mmxext movbe movdir64b movdiri mpx nx pconfig popcnt rdpru rdrand rdseed
    rdtscp rtm serialize sev sgx sgx_lc sme sse sse2 sse4a ssse3 stibp succor svm syscall tbm tme tsxldtrk vaes
    vmcb_clean vmx vpclmulqdq waitpkg wbnoinvd xgetbv1 xop xsave xsavec xsaveopt xsaves
"""
_X86 = {name: name.replace("_", "").upper() for name in _X86_SAME.split()} | {
    "3dnow": "AMD3DNOW",
    "3dnowext": "AMD3DNOWEXT",
    "abm": "LZCNT",
    "aes": "AESNI",
    "amd_ppin": "PPIN",
    "arch_capabilities": "IA32_ARCH_CAP",
    "cpb": "CPBOOST",
    "cx8": "CMPXCHG8",
    "decodeassists": "SVMDA",
    "flush_l1d": "FLUSH_L1D",
    "flushbyasid": "SVMFBASID",
    "fma": "FMA3",
    "fpu": "X87",
    "ht": "HTT",
    "hybrid_cpu": "HYBRID_CPU",
    "ibt": "CETIBT",
    "lahf_lm": "LAHF",
    "lbrv": "LBRVIRT",
    "md_clear": "MD_CLEAR",
    "npt": "SVMNP",
    "nrip_save": "NRIPS",
    "overflow_recov": "MCAOVERFLOW",
    "pausefilter": "SVMPF",
    "pclmulqdq": "CLMUL",
    "pfthreshold": "SVMPFT",
    "pni": "SSE3",
    "sep": "SYSEE",
    "sev_es": "SEV_ES",
    "sev_snp": "SEV_SNP",
    "sha_ni": "SHA",
    "ssbd": "SPEC_CTRL_SSBD",
    "sse4_1": "SSE4",
    "sse4_2": "SSE42",
    "svm_lock": "SVML",
    "tdx_guest": "TDX_GUEST",
    "topoext": "TOPEXT",
    "tsc_scale": "TSCRATEMSR",
    "user_shstk": "CETSS",
}
_X86_LEVELS = (
    "lm cmov cx8 fpu fxsr mmx sse sse2",
    "cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3",
    "avx avx2 bmi1 bmi2 f16c fma abm movbe xsave",
    "avx512f avx512bw avx512cd avx512dq avx512vl",
)
_ARM32 = {"vfpv3": "VFPv3", "vfpv3d16": "VFPv3D16", "vfpv4": "VFPv4"}


def x86_flags(linux: Set[str]) -> frozenset[str]:
    flags = {_X86[name] for name in linux & _X86.keys()}
    if "xsave" in linux:
        flags.add("OSXSAVE")  # Linux shows xsave only where it has turned it on
    for level, needs in enumerate(_X86_LEVELS, 1):
        if not set(needs.split()) <= linux:
            break
        flags.add(f"X86_64_V{level}")
    return frozenset(flags)


def arm_flags(linux: Set[str]) -> frozenset[str]:
    return frozenset(_ARM32.get(name, name.upper()) for name in linux)
