import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nfd_agent import limits
from nfd_agent.budget import Budget
from nfd_agent.template.execution import render
from nfd_agent.template.functions import FUNCTIONS
from nfd_agent.template.parser import parse_template

DEVICES = [
    {"class": "0200", "vendor": "8086"},
    {"class": "0302", "vendor": "10de"},
    {"class": "0200", "vendor": "15b3"},
]

OUTPUTS = [
    (
        '{{ semverCompare ">=1.2, <2 || ^3.1" "v3.4" }} {{ semverCompare "~1.2" "1.3.0" }}'
        ' {{ semverCompare "1 - 2.x" "2.9" }}',
        "true false true",
    ),
    ('{{ semverCompare ">=6" "6.1.0-18-amd64" }} {{ semverCompare ">=6-0" "6.1.0-18-amd64" }}', "false true"),
    (
        '{{ semverCompare ">1.2" "1.2.9" }} {{ semverCompare "^0.2.1" "0.3.0" }} {{ semverCompare "!=1.x" "2.0.0" }}',
        "false false true",
    ),
    (
        '{{ semverCompare ">1.0.0-rc.9" "1.0.0-rc.10" }} {{ semver "v1.2-rc+b" }} {{ (semver "6.1.0").Minor }}',
        "true 1.2.0-rc+b 1",
    ),
    (
        '{{ regexSplit "[-.]" "6.1.0-18" -1 }} {{ regexSplit "" "abc" 2 }} {{ regexQuoteMeta "a.b" }}',
        "[6 1 0 18] [a bc] a\\.b",
    ),
    (
        '{{ kebabcase "NVIDIA A100 HTTPServer" }} {{ snakecase "Disk2tb" }} {{ camelcase "big_HTTP-server" }}',
        "nvidia-a100-http-server disk_2tb BigHttpServer",
    ),
    (
        '{{ toJson (dict "b" (list 1 1.5 nil) "a" "<") }} {{ toRawJson "<" }} {{ toPrettyJson (list (dict)) }}',
        '{"a":"\\u003c","b":[1,1.5,null]} "<" [\n  {}\n]',
    ),
    (
        '{{ (fromJson `{"a": [2]}`).a }} {{ fromJson "{" }} {{ kindOf (fromJson "1") }} {{ kindIs "slice" list }}',
        "[2] <no value> float64 true",
    ),
    (
        '{{ b64enc "gpu" }} {{ b64dec "Z3B1" }} {{ b32enc "a" }} {{ adler32sum "a" }} {{ sha1sum "a" | trunc 8 }}',
        "Z3B1 gpu ME====== 6422626 86f7e437",
    ),
    (
        '{{ $d := dict "a" (dict "b" 1) }}{{ dig "a" "b" 0 $d }} {{ dig "a" "c" "none" $d }} {{ omit $d "a" }}',
        "1 none map[]",
    ),
    (
        '{{ merge (dict "a" 1 "b" "") (dict "a" 2 "b" 3) }} {{ mergeOverwrite (dict "a" 1) (dict "a" 2) }}',
        "map[a:1 b:3] map[a:2]",
    ),
    (
        '{{ addf 0.1 0.2 }} {{ divf 1 3 }} {{ round 2.567 2 }} {{ maxf 1 "1.5" }} {{ seq 5 -2 0 }}'
        ' {{ toDecimal "17" }}',
        "0.3 0.3333333333333333 2.57 1.5 5 3 1 15",
    ),
    (
        '{{ base "/dev/dri/card0" }} {{ dir "a/b/../c" }} {{ ext "a.ko.xz" }} {{ splitn "." 2 "6.1.0" }}',
        "card0 a .xz map[_0:6 _1:1.0]",
    ),
    (
        "{{ chunk 2 (tuple 1 2 3) }} {{ mustFirst (list 1) }} {{ deepEqual (list 1) (list true) }}"
        ' {{ abbrev 5 "abcdef" }}',
        "[[1 2] [3]] 1 false ab...",
    ),
    (
        '{{ plural "gpu" "gpus" 2 }} {{ initials "a b" }} {{ untitle "Ab Cd" }} {{ nindent 1 "a" }}',
        "gpus ab ab cd \n a",
    ),
    ("a {{- 1 }} {{ 2 -}} \n b", "a1 2b"),
    ("a {{- /* gone */ -}} b{{/* }} */}}{{-3}}", "ab-3"),
    ('{{ "\\x41\\u00e9\\101\\"" }}{{ `\\n}}` }}{{ \'a\' }}', 'AéA"\\n}}97'),
    (
        "{{ 0x1F }} {{ 010 }} {{ 1_000 }} {{ 1.50 }} {{ 1e3 }} {{ 1e21 }} {{ 0.00001 }} {{ true }}",
        "31 8 1000 1.5 1000 1e+21 1e-05 true",
    ),
    ("{{ 999999.0 }} {{ floor 1000000 }} {{ 2500000.5 }}", "999999 1e+06 2.5000005e+06"),
    ('{{ int "22.04" }} {{ add 1 "1.5" }} {{ int "2." }} {{ float64 " 1" }} {{ slice list }}', "0 1 0 0 <no value>"),
    ("{{ range .pci.device }}{{ .vendor }},{{ end }}", "8086,10de,15b3,"),
    (
        "{{ range $i, $d := .pci.device }}{{ $i }}:{{ $d.class }}/{{ len $.pci.device }} {{ end }}.",
        "0:0200/3 1:0302/3 2:0200/3 .",
    ),
    ("{{ range $k, $v := first .pci.device }}{{ $k }}-{{ $v }}.{{ end }}", "class-0200.vendor-8086."),
    ("{{ range 5 }}{{ if eq . 1 }}{{ continue }}{{ else if eq . 3 }}{{ break }}{{ end }}{{ . }}{{ end }}", "02"),
    ("{{ range list }}a{{ else }}b{{ end }}", "b"),
    ('{{ with "" }}a{{ else with "b" }}{{ . }}{{ else }}c{{ end }}', "b"),
    ("{{ $n := 0 }}{{ range .pci.device }}{{ $n = add $n 2 }}{{ end }}{{ $n }}", "6"),
    ("{{ $n := 0 }}{{ if true }}{{ $n := 1 }}{{ $n }}{{ end }}{{ $n }}", "10"),
    (
        '{{ define "v" }}<{{ .vendor }}>{{ end }}{{ template "v" last .pci.device }}{{ block "b" 1 }}{{ . }}{{ end }}',
        "<15b3>1",
    ),
    ("{{ (last .pci.device).vendor | upper | trunc 3 }} {{ rest .pci.device | len }}", "15B 2"),
    ('{{ index .pci.device 1 "vendor" }}[{{ index (first .pci.device) "nothing" }}]', "10de[]"),
    (
        "{{ first .pci.device }} {{ list 1 (list true) }} {{ first (list) }}",
        "map[class:0200 vendor:8086] [1 [true]] <no value>",
    ),
    ('{{ and 1 0 (fail "no") }} {{ or 0 "x" (fail "no") }} {{ not 0 }} {{ 0 | or "" }}', "0 x true 0"),
    (
        '{{ eq 1 2 1 }} {{ ne "a" "a" }} {{ lt "10" "9" }} {{ le 2 2 }} {{ gt 1 2 }} {{ ge 1.5 1.0 }}',
        "true false true true false true",
    ),
    (
        '{{ print 1 2 "a" 3 }}|{{ printf "%03d %-3s|%5.1f %x %#x %q %v %t %.2s %+d%%" -7 "a" 2.25 '
        '"hi" 255 "q" (list 1) true "abc" 1 }}',
        '1 2a3|-07 a  |  2.2 6869 0xff "q" [1] true ab +1%',
    ),
    (
        '{{ "a b" | upper | replace " " "_" | trimPrefix "A" | trimSuffix "C" }} {{ title "ab cd" }} {{ lower "AB" }}',
        "_B Ab Cd ab",
    ),
    (
        '{{ trunc 2 "abc" }} {{ trunc -2 "abc" }} {{ substr 1 -1 "abc" }} {{ trimAll "-_" "_a-" }} {{ nospace "a b" }}',
        "ab bc bc a ab",
    ),
    (
        '{{ contains "b" "abc" }} {{ hasPrefix "b" "abc" }} {{ hasSuffix "c" "abc" }} {{ repeat 2 "ab" }}',
        "true false true abab",
    ),
    (
        '{{ quote "a" 1 }} {{ squote "a" }} {{ cat "a" 1 }} {{ toString 1 | len }} {{ sha256sum "a" | trunc 8 }}',
        '"a" "1" \'a\' a 1 1 ca978112',
    ),
    (
        '{{ (split "." "6.1.0")._1 }} {{ splitList "." "6.1" | reverse | join "-" }} {{ toStrings (list 1 2) }}',
        "1 1-6 [1 2]",
    ),
    (
        '{{ atoi "010" }} {{ atoi "x" }} {{ int "010" }} {{ int "0x10" }} {{ int "08" }} {{ int64 2.9 }} '
        '{{ int "2.0" }}',
        "10 0 8 16 0 2 2",
    ),
    (
        '{{ add 1 "2" }} {{ add1 1 }} {{ sub 1 3 }} {{ mul 2 3 4 }} {{ div -7 2 }} {{ mod -7 2 }} '
        '{{ max 1 "3" }} {{ min 1 3 }}',
        "3 2 -2 24 -3 -1 3 1",
    ),
    (
        '{{ add 9223372036854775807 1 }} {{ floor 1.5 }} {{ ceil "1.5" }} {{ float64 "2.50" }}',
        "-9223372036854775808 1 2 2.5",
    ),
    ("{{ until 3 }} {{ until -2 }} {{ untilStep 1 6 2 }} {{ untilStep 1 6 -1 }}", "[0 1 2] [0 -1] [1 3 5] []"),
    (
        "{{ $l := list 1 2 2 0 }}{{ rest $l }}{{ initial $l }}{{ uniq $l }}{{ compact $l }}"
        "{{ without $l 2 }}{{ slice $l 1 3 }}",
        "[2 2 0][1 2 2][1 2 0][1 2 2][1 0][2 2]",
    ),
    (
        "{{ append (list 1) 2 }}{{ prepend (list 1) 2 }}{{ concat (list 1) (list 2) }}"
        '{{ has "1" (list 1) }}{{ sortAlpha (list "b" "a") }}',
        "[1 2][2 1][1 2]false[a b]",
    ),
    (
        "{{ $n := dict }}{{ range .pci.device }}{{ $_ := set $n .class (add1 (get $n .class)) }}{{ end }}{{ $n }}",
        "map[0200:2 0302:1]",
    ),
    (
        '{{ $d := dict "a" 1 "b" }}{{ hasKey $d "b" }} {{ keys $d | sortAlpha }} {{ pluck "a" $d $d }} '
        '{{ values (dict "a" 1) }}',
        "true [a b] [1 1] [1]",
    ),
    (
        '{{ "" | default "d" }} {{ empty 0 }} {{ coalesce "" 2 }} {{ ternary "y" "n" false }} '
        "{{ all 1 0 }} {{ any 1 0 }}",
        "d true 2 n false true",
    ),
    (
        '{{ regexMatch "^b" "ab" }} {{ regexFind "[0-9]+" "a12b3" }} {{ regexFindAll "[0-9]" "a12b3" 2 }}',
        "false 12 [1 2]",
    ),
    (
        '{{ regexReplaceAll "eth([0-9]*)" "eth.eth10." "${1}g$1g$$" }} {{ regexReplaceAllLiteral "x*" "axb" "$1" }}',
        "g$.10g$. $1a$1b$1",
    ),
]

MISTAKES = {
    "{{ now }}": "must not depend on the time",
    '{{ semverCompare "newest" "1.0" }}': "'newest' is not a constraint",
    '{{ semver "6.1.0_rpt" }}': "is not a semantic version",
    "{{ divf 1 0 }}": "divides by zero",
    "{{ .usb.device }}": "line 1: there is no 'usb' here, only 'pci'",
    "a\n{{ range .pci.device }}\n{{ .serial }}{{ end }}": "line 3: there is no 'serial' here",
    "{{ .pci.device.class }}": "a list has no field 'class'",
    "\n{{ range .pci.device }}": "line 2: {{ end }} is missing",
    "{{ end }}": "end belongs to no if",
    "{{ .pci": "{{ is not closed",
    "{{ }}": "unexpected '}}'",
    "{{ (1 }}": "( is not closed",
    "{{ $x }}": "'$x' is not declared",
    "{{ if true }}{{ $x := 1 }}{{ end }}{{ $x }}": "'$x' is not declared",
    "{{ break }}": "outside a range",
    '{{ env "HOME" }}': "no function 'env'",
    '{{ uper "a" }}': "did you mean upper?",
    "{{ upper 1 }}": "upper: it needs string where it was given int",
    "{{ upper }}": "upper: it takes (string), and was given 0",
    '{{ gt "10" 9 }}': "cannot compare string with int",
    "{{ div 1 0 }}": "by zero",
    "{{ index .pci.device 3 }}": "3 is out of range",
    "{{ 'ab' }}": "double quotes",
    "{{ 1 2 }}": "only a function takes arguments",
    "{{ 1 | 2 }}": "only a function can follow",
    '{{ template "x" }}': "no template 'x'",
    '{{ regexFind "(" "a" }}': "not an RE2 regular expression",
}

ENDLESS = {
    "{{ range 9000000000000000000 }}{{ end }}": "steps",
    "{{ until 9000000000000000000 }}": "steps",
    "{{ range until 999 }}{{ range until 999 }}{{ range until 999 }}{{ end }}{{ end }}{{ end }}": "steps",
    '{{ define "a" }}{{ template "a" }}{{ end }}{{ template "a" }}': "nested deeper",
    '{{ repeat 9000000000000 "a" }}': "more text",
    '{{ $s := repeat 99999 "a" }}{{ replace "a" $s $s }}': "more text",
    '{{ $s := repeat 99999 "a" }}{{ regexReplaceAll "" $s $s }}': "more text",
    '{{ join (repeat 99999 "a") (until 999) }}': "more text",
    '{{ $s := "a" }}{{ range 99 }}{{ $s = print $s $s }}{{ end }}': "more text",
    "{{ range 99999 }}0123456789{{ end }}": "more text",
    "{{ $l := list }}{{ range 30 }}{{ $l = list $l $l }}{{ end }}": "steps",
    '{{ $d := dict }}{{ set $d "self" $d }}': "nested deeper",
    '{{ regexFindAll "a*b|a" (repeat 99999 "a") -1 }}': "steps",
    '{{ range 99999 }}{{ regexMatch (printf "(.{%d}){9}" (mod . 99)) "" }}{{ end }}': "steps",
    "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}": "nested deeper",
    "{{ if 1 }}" * 5000: "nested deeper",
    "a" * (limits.TEMPLATE + 1): "longer than the limit",
}


def run(source, steps=limits.RULE_STEPS // 4):
    return render(parse_template(source), {"pci": {"device": DEVICES}}, Budget(steps))


@pytest.mark.parametrize(("source", "output"), OUTPUTS)
def test_a_template_gives_what_go_gives(source, output):
    assert run(source) == output


@pytest.mark.parametrize(("source", "message"), [*MISTAKES.items(), *ENDLESS.items()], ids=lambda text: text[:60])
def test_a_wrong_or_endless_template_is_stopped_with_the_cause(source, message):
    with pytest.raises(ValueError, match=r".") as caught:
        run(source)
    assert message in str(caught.value)


PIECES = '{{ }} {{- -}} ( ) | . $ $x := = , if else end range with define template nil .pci .device 1 -1 "a" \' ` /* */'
VALUES = ["0", "-1", "3", "1.5", "1e999", '""', '"a"', '"%d%"', "nil", "true", "(list)", '(list 1 "a")', "(dict)", "$"]


@given(st.lists(st.sampled_from([*PIECES.split(), " ", " ", "len", "\n"]), max_size=14))
def test_any_text_is_rendered_or_refused(pieces):
    with contextlib.suppress(ValueError):
        assert isinstance(run("{{ " + " ".join(pieces), 1000), str)


@settings(max_examples=80)
@given(st.lists(st.sampled_from(VALUES), max_size=3))
def test_every_function_takes_any_arguments_or_refuses_them(arguments):
    for name in FUNCTIONS:
        with contextlib.suppress(ValueError):
            assert isinstance(run(f"{{{{ {name} {' '.join(arguments)} }}}}", 1000), str)
