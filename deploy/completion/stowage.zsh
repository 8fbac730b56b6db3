#compdef stowage
# Commands and flags are read from --help, so they are always those of the installed binary.

local program=$words[1] line
local -a help found fields

if ((CURRENT == 2)); then
    for line in ${(M)${(f)"$($program --help 2>/dev/null)"}:#  [a-z]*}; do
        fields=(${=line})
        found+=("$fields[1]:$fields[2,-1]")
    done
    _describe command found
    return
fi

help=(${(f)"$($program $words[2] --help 2>/dev/null)"})
for line in ${(M)help:#  --*}; do
    fields=(${=line//[][]/})
    case $fields[2] in
    FILE | PATH) found+=("*$fields[1]=[$fields[3,-1]]:file:_files") ;;
    DIR | ROOT) found+=("*$fields[1]=[$fields[3,-1]]:folder:_files -/") ;;
    [A-Z][A-Z]*) found+=("*$fields[1]=[$fields[3,-1]]:value:") ;;
    *) found+=("$fields[1][$fields[2,-1]]") ;;
    esac
done

# A line that is only a list, like "containerd, crio or docker.", has the choices.
for line in ${(M)help:#([a-z0-9]##, )##[a-z0-9]## or [a-z0-9]##.}; do
    found+=("1:choice:(${line//(,| or|.)/})")
done

shift words
((CURRENT--))
_arguments $found "*:argument:$([[ $help[1] == *' PATH...' ]] && echo _files)"
