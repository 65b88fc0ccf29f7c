# Listens on a sandbox's loopback, and carries each connection over standard input and output.
# A frame is a kind, a connection's number, a length and that many bytes. The kinds are
# L (listening), O (opened), D (data), C (closed) and S (all that was sent to this connection is written).
use strict;
use IO::Socket::INET;
$SIG{PIPE} = 'IGNORE';
binmode $_ for *STDIN, *STDOUT;
$| = 1;
my $server = IO::Socket::INET->new(LocalAddr => "127.0.0.1:$ARGV[0]", Listen => 256, ReuseAddr => 1) or die $@;
$server->blocking(0);
my ($count, $input, %client, %unsent) = (0, '');

sub frame { print pack 'a N N/a*', $_[0], $_[1], $_[2] // '' }
sub drop { close delete $client{$_[0]}; delete $unsent{$_[0]} }

frame('L', 0);
while (1) {
    my ($readable, $writable) = ('', '');
    vec($readable, fileno $_, 1) = 1 for *STDIN, $server, values %client;
    vec($writable, fileno $client{$_}, 1) = 1 for keys %unsent;
    next if select($readable, $writable, undef, undef) < 1;
    for my $number (keys %client) {
        my $socket = $client{$number};
        my $ended;
        if (vec $writable, fileno $socket, 1) {
            my $written = syswrite $socket, $unsent{$number};
            $ended = !(defined $written or $!{EAGAIN});
            substr $unsent{$number}, 0, $written // 0, '';
            delete $unsent{$number}, frame('S', $number) unless length $unsent{$number};
        }
        if (vec $readable, fileno $socket, 1) {
            my $read = sysread $socket, my $data, 65536;
            frame('D', $number, $data) if $read;
            $ended ||= defined $read ? !$read : !$!{EAGAIN};
        }
        drop($number), frame('C', $number) if $ended;
    }
    while (my $socket = $server->accept) {
        $socket->blocking(0);
        setsockopt $socket, 6, 1, 1;  # TCP_NODELAY
        $client{++$count} = $socket;
        frame('O', $count);
    }
    next unless vec $readable, 0, 1;
    sysread STDIN, $input, 1 << 20, length $input or exit;
    while (length $input >= 9) {
        my ($kind, $number, $length) = unpack 'a N N', $input;
        last if length $input < 9 + $length;
        my $data = substr substr($input, 0, 9 + $length, ''), 9;
        next unless $client{$number};
        $kind eq 'C' ? drop($number) : ($unsent{$number} .= $data);
    }
}
