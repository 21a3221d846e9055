#!/usr/bin/env bash
# Relative links and their anchors must resolve, and sh and python blocks must parse. Usage: check_text.sh PAGE.md...
set -euo pipefail
export LC_ALL=C

status=0
complain() {
  echo "$*" >&2
  status=1
}

check_block() {
  local place=$1 language=$2 code=$3
  case $language in
    sh) bash -n <<<"$code" || complain "$place: this block is not valid bash" ;;
    python)
      command -v python3 >/dev/null || return 0
      python3 -c 'import sys; compile(sys.stdin.buffer.read(), "block", "exec")' <<<"$code" ||
        complain "$place: this block is not valid Python"
      ;;
  esac
}

declare -A anchors # By "PAGE#ANCHOR".
link_places=() link_targets=()

# As GitHub names a heading. One that is repeated gets a number.
note_heading() {
  local page=$1 slug=${2,,} repeat=0 key
  slug=${slug//[^a-z0-9_ -]/}
  key=$page#${slug// /-}
  while [[ -n ${anchors[$key]-} ]]; do key=$page#${slug// /-}-$((++repeat)); done
  anchors[$key]=1
}

note_links() {
  local place=$1 text=$2 code=$'^([^`]*)`[^`]*`(.*)$' link='\]\(([^) ]+)[^)]*\)(.*)$'
  while [[ $text =~ $code ]]; do text=${BASH_REMATCH[1]}${BASH_REMATCH[2]}; done
  while [[ $text =~ $link ]]; do
    link_places+=("$place")
    link_targets+=("${BASH_REMATCH[1]}")
    text=${BASH_REMATCH[2]}
  done
}

read_page() {
  local page=$1 number=0 lines line block_start='' indent language code fence=$'^( *)(```|<!-- )([a-z+]*) *$'
  mapfile -t lines <"$page"
  for line in "${lines[@]}"; do
    ((++number))
    if [[ -z $block_start ]]; then
      if [[ $line =~ $fence ]]; then
        block_start=$page:$number indent=${BASH_REMATCH[1]} language=${BASH_REMATCH[3]} code=''
        continue
      fi
      if [[ $line =~ ^#+\ (.*)$ ]]; then note_heading "$page" "${BASH_REMATCH[1]}"; fi
      if [[ $line == *']('* ]]; then note_links "$page:$number" "$line"; fi
    elif [[ $line == "$indent"'```' || $line == "$indent-->" ]]; then
      check_block "$block_start" "$language" "$code"
      block_start=''
    else
      code+=${line#"$indent"}$'\n'
    fi
  done
  [[ -z $block_start ]] || complain "$block_start: this block is never closed"
}

check_link() {
  local place=$1 target=$2 file=${1%:*}
  [[ ! $target =~ ^[a-z]+: ]] || return 0
  [[ $target == '#'* ]] || file=${file%/*}/${target%%#*}
  if [[ ! -e $file ]]; then
    complain "$place: there is no file for the link to $target"
  elif [[ $target == *'#'* ]]; then
    local key
    key=$(realpath "$file")#${target#*#}
    [[ -n ${anchors[$key]-} ]] || complain "$place: there is no heading for the link to $target"
  fi
}

for page in "${@:?no pages were given}"; do read_page "$(realpath "$page")"; done
for i in "${!link_places[@]}"; do check_link "${link_places[i]}" "${link_targets[i]}"; done
echo "Checked $# pages with ${#link_places[@]} links."
exit "$status"
