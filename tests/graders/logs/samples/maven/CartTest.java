import org.junit.*;

public class CartTest {
    @Test public void passes() {}
    @Test public void fails() { Assert.fail("wrong"); }
    @Test public void isForgiven() { Assert.fail("wrong"); }
    @Test @Ignore public void skips() {}
}
