# Lists the files of process 1, which is another container's or this one's own. BusyBox understands this too.
# Each record ends in two slashes and a line end, since no path holds two slashes in a row.
root=/proc/1/root/

# Prints a record for each extended attribute. Perl has no name for llistxattr, which has two numbers.
in_perl='
use Config;
my $llistxattr = $Config{archname} =~ /^x86_64/ ? 195 : 12;
for my $path (@ARGV) {
    my $names = "\0" x 65536;
    my $length = syscall($llistxattr, $path, $names, length $names);
    print "attribute ", unpack("H*", $_), " $path//\n" for $length > 0 ? split /\0/, substr $names, 0, $length : ();
}'
in_python='
import os, sys
for path in sys.argv[1:]:
    for name in os.listxattr(path, follow_symlinks=False):
        sys.stdout.buffer.write(os.fsencode("attribute " + os.fsencode(name).hex() + " " + path + "//\n"))'

if [ "$1" = with-attributes ] && command -v perl >/dev/null; then
    set -- -exec perl -e "$in_perl" {} +
elif [ "$1" = with-attributes ] && command -v python3 >/dev/null; then
    set -- -exec python3 -ISc "$in_python" {} +
else
    set --
fi

# The engine writes /etc/hostname as the container starts, so all that the sandbox changed is newer.
if [ $# != 0 ] && find / -maxdepth 0 -cnewer / >/dev/null 2>&1; then
    set -- -cnewer "${root}etc/hostname" "$@"
fi
exec find "$root" -xdev -exec stat -c '%f %u %g %h %i %s %Y|%y|%z|%n//' {} + "$@"
