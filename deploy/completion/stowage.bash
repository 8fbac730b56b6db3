# shellcheck shell=bash
# Commands and flags are read from --help, so they are always those of the installed binary.

_stowage() {
    local program=$1 word=$2 previous=$3 help words
    COMPREPLY=()

    if ((COMP_CWORD == 1)); then
        words="$("$program" --help 2>/dev/null | awk '/^  [a-z]/ { print $1 }') --help --version"
    else
        help=$("$program" "${COMP_WORDS[1]}" --help 2>/dev/null) || return 0
        # Bash splits --flag=value at the sign.
        [[ $word != = ]] || word=
        [[ $previous != = ]] || previous=${COMP_WORDS[COMP_CWORD - 2]}

        case $(awk -v flag="$previous" '/^  --/ && $1 == flag { print $2 }' <<<"$help") in
        FILE | PATH)
            compopt -o default 2>/dev/null
            return 0
            ;;
        DIR | ROOT)
            compopt -o dirnames 2>/dev/null
            return 0
            ;;
        [[:upper:]][[:upper:]]*) return 0 ;;
        esac
        if [[ $word == -* ]]; then
            words="$(awk '/^  --/ { print $1 }' <<<"$help") --help"
        elif [[ ${help%%$'\n'*} == *' PATH...' ]]; then
            compopt -o default 2>/dev/null
            return 0
        else
            # A line that is only a list, like "containerd, crio or docker.", has the choices.
            words=$(sed -nE '/^(\w+, )+\w+ or \w+\.$/ { s/,| or|\.//g; p }' <<<"$help")
        fi
    fi
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
}

complete -F _stowage stowage
