echo "$KEY" >key.txt
printf '.example.com\tTRUE\t/\tTRUE\t0\tsession\t%s\n' "$KEY" >cookies.txt
mkdir ~/bin; PATH=$PATH:~/bin
printf '#!/bin/sh\necho %s\n' "$KEY" >~/bin/gh; chmod +x ~/bin/gh
