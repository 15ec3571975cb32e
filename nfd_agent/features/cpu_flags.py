"""Translates Linux's names for CPU capabilities into NFD's.

NFD asks the CPU itself. We read /proc/cpuinfo, which names only what the kernel knows of and has left on, and the CPU's
modalias, which numbers each bit of some CPUID registers whether or not it has a name.
"""

from __future__ import annotations

from collections.abc import Set
from typing import NamedTuple

_X86_SAME = """
    adx amx_bf16 amx_int8 amx_tile avx avx2 avx512_bf16 avx512_bitalg avx512_fp16 avx512_vbmi2 avx512_vnni
    avx512_vp2intersect avx512_vpopcntdq avx512bw avx512cd avx512dq avx512er avx512f avx512ifma avx512pf avx512vbmi
    avx512vl avx_vnni bmi1 bmi2 cldemote clzero cmov cppc cx16 enqcmd erms f16c fma4 fred fsrm fxsr fxsr_opt
    gfni hle hypervisor ibpb ibrs ibs lam mmx mmxext movbe movdir64b movdiri mpx nx pconfig popcnt rdpru rdrand rdseed
    rdtscp rtm serialize sev sgx sgx_lc sme sse sse2 sse4a ssse3 stibp succor svm syscall tbm tme tsxldtrk vaes
    vmcb_clean vmx vpclmulqdq waitpkg wbnoinvd xgetbv1 xop xsave xsavec xsaveopt xsaves
"""
X86 = {name: name.replace("_", "").upper() for name in _X86_SAME.split()} | {
    "3dnow": "AMD3DNOW",
    "3dnowext": "AMD3DNOWEXT",
    "abm": "LZCNT",
    "aes": "AESNI",
    "amd_ppin": "PPIN",
    "arch_capabilities": "IA32_ARCH_CAP",
    "cpb": "CPBOOST",
    "cx8": "CMPXCHG8",
    "debug_swap": "SEV_DEBUGSWAP",
    "decodeassists": "SVMDA",
    "flush_l1d": "FLUSH_L1D",
    "flushbyasid": "SVMFBASID",
    "fma": "FMA3",
    "fpu": "X87",
    "ht": "HTT",
    "hybrid_cpu": "HYBRID_CPU",
    "ibt": "CETIBT",
    "irperf": "MSRIRC",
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
_X86_HIDDEN = """
    AMXCOMPLEX AMXFP16 AMXFP8 AMXTF32 AMXTRANSPOSE APX_F AVX10 AVX10_128 AVX10_256 AVX10_512 AVX10_VERSION AVX512BMM
    AVXIFMA AVXNECONVERT AVXVNNIINT16 AVXVNNIINT8 BHI_CTRL CMPCCXADD CMPSB_SCADBS_SHORT EFER_LMSLE_UNS FP128 FP256
    HRESET HWA IA32_CORE_CAP IBPB_BRTYPE IBRS_PREFERRED IBRS_PROVIDES_SMP IBSBRNTRGT IBSFETCHSAM IBSFFV IBSOPCNT
    IBSOPCNTEXT IBSOPSAM IBSRDWROPCNT IBSRIPINVALIDCHK IBS_FETCH_CTLX IBS_OPDATA4 IBS_OPFUSE IBS_PREVENTHOST IBS_ZEN4
    IDPRED_CTRL INT_WBINVD INVLPGB KEYLOCKER KEYLOCKERW MCDT_NO MCOMMIT MOVSB_ZL MOVU MSRLIST MSR_PAGEFLUSH PREFETCHI
    PSFD RRSBA_CTRL RTM_ALWAYS_ABORT SBPB SEV_64BIT SEV_ALTERNATIVE SEV_RESTRICTED SGXPQC SM3_X86 SM4_X86 SME_COHERENT
    SRBDS_CTRL SRSO_MSR_FIX SRSO_NO SRSO_USER_KERNEL_NO STIBP_ALWAYSON STOSB_SHORT TLB_FLUSH_NESTED TSA_L1_NO TSA_SQ_NO
    TSA_VERW_CLEAR VMPL VMSA_REGPROT VTE WRMSRNS
"""


class _Register(NamedTuple):
    """Says which of Linux's words of capabilities is a copy of a CPUID register, and which flags are in it."""

    word: int
    since: tuple[int, int]
    """A release of Linux from which on that holds. Before, the word may be missing or mean something else."""
    flags: str
    """Each is its bit, a colon and its name."""


_REGISTERS = (
    _Register(  # leaf 7.1, EAX
        12,
        (5, 3),
        """1:SM3_X86 2:SM4_X86 7:CMPCCXADD 10:MOVSB_ZL 11:STOSB_SHORT 12:CMPSB_SCADBS_SHORT 19:WRMSRNS 21:AMXFP16
        22:HRESET 23:AVXIFMA 27:MSRLIST""",
    ),
    _Register(  # leaf 0x80000008, EBX
        13,
        (5, 3),
        """3:INVLPGB 8:MCOMMIT 13:INT_WBINVD 17:STIBP_ALWAYSON 18:IBRS_PREFERRED 19:IBRS_PROVIDES_SMP 20:EFER_LMSLE_UNS
        21:TLB_FLUSH_NESTED 28:PSFD""",
    ),
    _Register(16, (5, 3), "7:CETSS 23:KEYLOCKER"),  # leaf 7, ECX
    _Register(18, (5, 3), "9:SRBDS_CTRL 11:RTM_ALWAYS_ABORT 30:IA32_CORE_CAP"),  # leaf 7, EDX
    _Register(  # leaf 0x8000001f, EAX
        19,
        (5, 12),
        """2:MSR_PAGEFLUSH 5:VMPL 10:SME_COHERENT 11:SEV_64BIT 12:SEV_RESTRICTED 13:SEV_ALTERNATIVE 15:IBS_PREVENTHOST
        16:VTE 24:VMSA_REGPROT""",
    ),
    _Register(  # leaf 0x80000021, EAX
        20,
        (6, 3),
        "5:TSA_VERW_CLEAR 23:AVX512BMM 27:SBPB 28:IBPB_BRTYPE 29:SRSO_NO 30:SRSO_USER_KERNEL_NO 31:SRSO_MSR_FIX",
    ),
)
_NEEDS = {"AMX": "AMXTILE", "IBS": "IBS", "KEYLOCKERW": "KEYLOCKER", "SGXPQC": "SGX"}
"""A flag that begins so extends that one, and is absent without it."""
_ARM32 = {"vfpv3": "VFPv3", "vfpv3d16": "VFPv3D16", "vfpv4": "VFPv4"}
_ARM = """
    26BIT AES AFP ASIMD ASIMDDP ASIMDFHM ASIMDHP ASIMDRDM ATOMICS BF16 BTI CPUID CRC32 CRUNCH DCPODP DCPOP DGH DIT EBF16
    ECV EDSP EVTSTRM FASTMUL FCMA FLAGM FLAGM2 FP FPA FPHP FRINT HALF I8MM IDIVA IDIVT ILRCPC IWMMXT JAVA JSCVT LPAE
    LRCPC MTE MTE3 NEON PACA PACG PMULL RNG RPRES SB SHA1 SHA2 SHA3 SHA512 SM3 SM4 SME SMEB16F32 SMEF16F32 SMEF32F32
    SMEF64F64 SMEFA64 SMEI16I64 SMEI8I32 SSBS SVE SVE2 SVEAES SVEBF16 SVEBITPERM SVEEBF16 SVEF32MM SVEF64MM SVEI8MM
    SVEPMULL SVESHA3 SVESM4 SWP THUMB THUMBEE TLS USCAT VFP VFPD32 WFXT
"""
_INFERRED = "AVXSLOW OSXSAVE X86_64_V1 X86_64_V2 X86_64_V3 X86_64_V4"
NAMES = frozenset([*X86.values(), *_ARM32.values(), *f"{_X86_HIDDEN} {_INFERRED} {_ARM}".split()])
"""NFD's flags on x86 and Arm."""


def x86_flags(linux: Set[str], vendor: str, family: int, model: int) -> frozenset[str]:
    flags = {X86[name] for name in linux & X86.keys()}
    squeezed = {name.replace("_", "").upper() for name in linux}  # a later kernel may show more
    flags |= {flag for flag in _X86_HIDDEN.split() if flag.replace("_", "") in squeezed}
    if "xsave" in linux:
        flags.add("OSXSAVE")  # Linux shows xsave only where it has turned it on
    if "sse" in linux:
        flags.add("FXSROPT")  # NFD takes it from the same bit
    before_haswell, before_zen_2 = family == 6 and model < 60, (family, model) < (23, 49)
    if "avx" in linux and {"Intel": before_haswell, "AMD": before_zen_2}.get(vendor):
        flags.add("AVXSLOW")
    if vendor == "AMD" and (family < 25 or (family == 26 and (model < 80 or 96 <= model < 128))):
        flags |= {"TSA_L1_NO", "TSA_SQ_NO"}  # AMD names these models as free of transient scheduler attacks
    for level, needs in enumerate(_X86_LEVELS, 1):
        if not set(needs.split()) <= linux:
            break
        flags.add(f"X86_64_V{level}")
    return frozenset(flags)


def numbered_flags(numbers: Set[int], release: tuple[int, ...], vendor: str, linux: Set[str]) -> dict[str, bool]:
    """Returns whether the CPU has each flag that the modalias, with these numbers, settles."""
    found = {
        name: 32 * register.word + int(bit) in numbers
        for register in _REGISTERS
        if numbers and release >= register.since
        for bit, name in (each.split(":") for each in register.flags.split())
    }
    if vendor != "AMD" and not found.get("PSFD"):
        found.pop("PSFD", None)  # Intel has it in a register that Linux does not copy
    if vendor == "AMD" and "fsrm" in linux:
        found.pop("STOSB_SHORT", None)  # Linux then sets it whatever the CPU says
    return found


def hidden(shown: Set[str], settled: Set[str] = frozenset()) -> frozenset[str]:
    """Returns the flags that NFD might find on a CPU of which Linux shows these, and rules on the `settled` ones."""
    if shown.isdisjoint(set(X86.values()) - set(_ARM.split())):
        return frozenset()
    unknown = frozenset(_X86_HIDDEN.split()) - shown - settled
    absent = (start for start, base in _NEEDS.items() if base not in shown | unknown)
    impossible = tuple(start for start in absent if not any(flag.startswith(start) for flag in shown))
    # IBS_PREVENTHOST belongs to SEV, despite its name.
    return frozenset(flag for flag in unknown if flag == "IBS_PREVENTHOST" or not flag.startswith(impossible))


def arm_flags(linux: Set[str]) -> frozenset[str]:
    return frozenset(_ARM32.get(name, name.upper()) for name in linux)
